"""Bundles: a Python or a Node and some packages, built once and given, read-only, to any glibc image."""

import asyncio
import functools
import hashlib
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import AsyncFileLock

from longrein.redaction.key_patterns import KeyContext, cleaned, keys_in
from longrein.runtime.files import atomically, cache_folder
from longrein.telemetry.logs import log
from longrein.types.errors import LongreinError

FORMAT = 1
BUNDLES_ROOT = "/opt/longrein"
"""The folder in which a sandbox has its bundles."""
DEFAULT_PYTHON = "python=3.12"
_NODE = "nodejs=24"
_GLIBC = "2.17"
"""The oldest glibc that a task's image may have."""
_GLIBC_FOR_NODE = "2.28"
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec' .*\n' '''|\S*python[\d.]*)\n")


@dataclass(frozen=True)
class Bundle:
    """A harness's packages with their own runtime, so that they work in any task's image.

    A bundle is built once, in the cache, and every sandbox gets it read-only. It has a Node if it has npm packages, and
    a Python unless it has only those.
    """

    pip: tuple[str, ...] = ()
    """Requirements, from PyPI."""
    npm: tuple[str, ...] = ()
    """Packages from npm."""
    conda: tuple[str, ...] = ()
    """Packages from conda-forge, which may name another `python` or `nodejs`."""

    def __post_init__(self) -> None:
        for source in ("pip", "npm", "conda"):
            packages = getattr(self, source)
            if isinstance(packages, str):
                packages = [packages]
            object.__setattr__(self, source, tuple(packages))

    def program(self, name: str) -> str:
        """Resolve a command's first word: to the bundle's own program if it has one, or else to the image's."""
        # A Python that has no packages is only the runtime, and the user means the image's.
        may_be_bundled = bool(self.pip) if name.startswith("python") else self != RUNTIME
        if may_be_bundled and "/" not in name and (self.folder / "bin" / name).exists():
            return f"{self.bin}/{name}"
        return name

    @property
    def name(self) -> str:
        """A digest of what the bundle holds."""
        return _digest(self)

    @property
    def folder(self) -> Path:
        """The bundle's folder on the host."""
        return cache_folder() / "bundles" / self.name

    @property
    def mount(self) -> str:
        """The bundle's folder inside a sandbox."""
        return f"{BUNDLES_ROOT}/{self.name}"

    @property
    def bin(self) -> str:
        """The folder with the packages' commands, inside a sandbox."""
        return f"{self.mount}/bin"

    @property
    def python(self) -> str:
        """The path of the bundle's Python, inside a sandbox."""
        return f"{self.bin}/python"

    @property
    def _conda_packages(self) -> tuple[str, ...]:
        runtimes = []
        if self.pip or not self.npm:
            runtimes.append(DEFAULT_PYTHON)
        if self.npm:
            runtimes.append(_NODE)
        if self.pip:
            runtimes.append("libstdcxx")  # Wheels count on the system for it, and a small image has none.
        named = {re.split(r"[^\w.-]", spec)[0] for spec in self.conda}
        defaults = [spec for spec in runtimes if spec.partition("=")[0] not in named]
        return (*defaults, *self.conda)

    async def build(self) -> None:
        """Install the packages into the cache, unless they are there already."""
        if self.folder.exists():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(self.folder.with_suffix(".lock")):
            if self.folder.exists():
                return
            log.info(f"Building a bundle, once: {' '.join(self._conda_packages + self.pip + self.npm)}")
            with atomically(self.folder) as draft:
                await self._install_conda(draft)
                if (draft / "bin/python").exists():
                    await self._install_pip(draft)
                if self.npm:
                    await self._install_npm(draft)
                await _run(["chmod", "-R", "a+rX", str(draft)], "Cannot make the bundle readable")

    async def _install_conda(self, prefix: Path) -> None:
        import rattler

        glibc = rattler.Override.string(_GLIBC_FOR_NODE if self.npm else _GLIBC)
        system = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides(libc=glibc))
        try:
            records = await rattler.solve(["conda-forge"], self._conda_packages, virtual_packages=system)
            await rattler.install(records, prefix, show_progress=False, alternative_target_prefix=self.mount)
        except Exception as error:  # rattler's errors share no base class.
            raise LongreinError(
                f"Cannot install {' '.join(self._conda_packages)} from conda-forge: {error}. A bundle needs the "
                f"network once; without one, copy {cache_folder()} from a machine that has it."
            ) from error

    async def _install_pip(self, prefix: Path) -> None:
        from uv import find_uv_bin

        python = str(prefix / "bin/python")
        programs_before = set((prefix / "bin").iterdir())
        if self.pip:
            # A URL with a password goes through the standard input, since anyone can read a command line.
            private = [package for package in self.pip if keys_in(package, KeyContext.PLAIN)]
            install = ["pip", "install", "--quiet", "--python", python, "--link-mode", "copy"]
            if private:
                install += ["--requirements", "-"]
            install += ["--", *(package for package in self.pip if package not in private)]
            await _run([find_uv_bin(), *install], f"Cannot install {' '.join(self.pip)}", "\n".join(private))
        for script in filter(Path.is_file, set((prefix / "bin").iterdir()) - programs_before):
            # It names the build folder. -I keeps the task's own modules and PYTHONPATH out of the harness.
            script.write_bytes(_SHEBANG.sub(f"#!{self.python} -I\n".encode(), script.read_bytes()))
        # The mount is read-only, so what is not compiled now is compiled again in every episode. Some packages
        # ship files that are not meant to compile, so the exit code says nothing.
        compile_all = f"import compileall; compileall.compile_dir({str(prefix / 'lib')!r}, quiet=2, workers=0)"
        await _run([python, "-I", "-W", "ignore", "-c", compile_all], "The bundle's Python does not run")

    async def _install_npm(self, prefix: Path) -> None:
        npm = [
            "env",
            f"PATH={prefix}/bin:{os.environ['PATH']}",
            "node",
            f"{prefix}/lib/node_modules/npm/bin/npm-cli.js",
        ]
        install = ["install", "--global", f"--prefix={prefix}", "--no-audit", "--no-fund", "--loglevel=error"]
        await _run([*npm, *install, "--", *self.npm], f"Cannot install {' '.join(self.npm)}")
        for link in filter(Path.is_symlink, list((prefix / "bin").iterdir())):
            with link.open("rb") as file:
                shebang = re.match(rb"#!/usr/bin/env (?:-S )?node(.*)", file.readline(200))
            if shebang:  # `env` would find the image's own Node, or none.
                script = shlex.quote(f"{self.mount}/{link.resolve().relative_to(prefix)}")
                link.unlink()
                link.write_text(f'#!/bin/sh\nexec {self.bin}/node{shebang[1].decode().rstrip()} {script} "$@"\n')
                link.chmod(0o755)


RUNTIME = Bundle()
"""The Python that runs the supervisor, and so is in every sandbox."""


@functools.cache
def _digest(bundle: Bundle) -> str:
    recipe = (FORMAT, bundle._conda_packages, bundle.pip, bundle.npm, os.uname().machine)
    return hashlib.sha256(cleaned(repr(recipe), KeyContext.PLAIN).encode()).hexdigest()[:12]


async def _run(command: list[str], problem: str, stdin: str = "") -> None:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        output, _ = await process.communicate(stdin.encode())
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise LongreinError(f"{problem}:\n{output.decode(errors='replace').strip()[-1500:]}")
