"""Bundles: a Python and some packages, built once and mounted read-only into any glibc image."""

import asyncio
import hashlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import AsyncFileLock

from longrein.core.errors import LongreinError
from longrein.core.files import atomically
from longrein.telemetry.logs import log

FORMAT = 1
_GLIBC = "2.17"
"""The oldest that task images may have."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longrein"
    return Path(os.environ.get("LONGREIN_CACHE") or default).resolve()


@dataclass(frozen=True)
class Bundle:
    pip: tuple[str, ...] = ()
    """Requirements, from PyPI."""
    conda: tuple[str, ...] = ("python=3.12",)
    """Packages from conda-forge."""

    @property
    def name(self) -> str:
        return hashlib.sha256(repr((FORMAT, self.conda, self.pip, os.uname().machine)).encode()).hexdigest()[:12]

    @property
    def folder(self) -> Path:
        return cache_folder() / "bundles" / self.name

    @property
    def mount(self) -> str:
        return f"/opt/longrein/{self.name}"

    @property
    def python(self) -> str:
        """Inside a sandbox."""
        return f"{self.mount}/bin/python"

    async def build(self) -> None:
        if self.folder.exists():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(self.folder.with_suffix(".lock")):
            if self.folder.exists():
                return
            log.info("Building a bundle, once", packages=" ".join(self.conda + self.pip), folder=str(self.folder))
            with atomically(self.folder) as draft:
                await self._install_conda(draft)
                await self._install_pip(draft)

    async def _install_conda(self, prefix: Path) -> None:
        import rattler

        system = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides(libc=rattler.Override.string(_GLIBC)))
        try:
            records = await rattler.solve(["conda-forge"], self.conda, virtual_packages=system)
            await rattler.install(records, prefix, show_progress=False, alternative_target_prefix=self.mount)
        except Exception as error:  # rattler's errors share no base class.
            raise LongreinError(
                f"Cannot install {' '.join(self.conda)} from conda-forge: {error}. A bundle needs the network once; "
                f"without one, copy {cache_folder()} from a machine that has it."
            ) from error

    async def _install_pip(self, prefix: Path) -> None:
        from uv import find_uv_bin

        python = str(prefix / "bin/python")
        if self.pip:
            install = [
                "pip",
                "install",
                "--quiet",
                "--python",
                python,
                "--link-mode",
                "copy",
                "--",
                *self.pip,
            ]
            await _run([find_uv_bin(), *install], f"Cannot install {' '.join(self.pip)}")
        # The mount is read-only, so what is not compiled now is compiled again in every episode. Some packages
        # ship files that are not meant to compile, so the exit code says nothing.
        compile_all = f"import compileall; compileall.compile_dir({str(prefix / 'lib')!r}, quiet=2, workers=0)"
        await _run([python, "-I", "-W", "ignore", "-c", compile_all], "The bundle's Python does not run")
        await _run(["chmod", "-R", "a+rX", str(prefix)], "Cannot make the bundle readable")


RUNTIME = Bundle()
"""In every sandbox, where it runs the supervisor."""


async def _run(command: list[str], problem: str) -> None:
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise LongreinError(f"{problem}:\n{output.decode(errors='replace').strip()[-1500:]}")
