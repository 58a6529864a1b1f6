"""Any command as a harness, described by a TOML table."""

import inspect
import re
import sys
from collections.abc import Collection
from pathlib import Path

from pydantic import Field, field_validator

from longrein.config.base import CommandLine, ConfigPath, MayHoldKeys
from longrein.harnesses.base import FOLDER, Assignment, Harness, Launch
from longrein.runtime.client_environment import client_environment
from longrein.runtime.private_files import files_under
from longrein.sandboxes.bundles import Bundle
from longrein.types.errors import LongreinError


class CommandHarness(Harness):
    command: CommandLine[list[str]] = Field(min_length=1)
    """The program and its arguments. No shell reads them, so a prompt stays text."""
    env: MayHoldKeys[dict[str, str]] = {}
    stdin: MayHoldKeys[str] = ""
    files: list[ConfigPath] = []
    """Files and folders to copy into `{files}`."""
    write: MayHoldKeys[dict[str, str]] = {}
    """Files to write into `{files}`, by name, such as a config that holds `{base_url}`."""
    logs: list[str] = []
    install: list[str] = []
    """Packages from PyPI, or after `npm:` or `conda:` from those."""
    _contents: dict[str, bytes] = {}

    @field_validator("files")
    @classmethod
    def _check_files(cls, paths: list[Path]) -> list[Path]:
        for path in paths:
            if not path.exists():
                raise ValueError(f"{path} does not exist")
        if len({path.name for path in paths}) < len(paths):
            raise ValueError("two of these have the same name, and they go into one folder")
        return paths

    @field_validator("write")
    @classmethod
    def _keep_prompt_out(cls, texts: dict[str, str]) -> dict[str, str]:
        if any("{prompt}" in text for text in texts.values()):
            raise ValueError("a prompt's quotes would break out of the file's syntax. Use {prompt_file}")
        return texts

    def bundle(self) -> Bundle:
        npm, conda = (
            [p.removeprefix(source) for p in self.install if p.startswith(source)] for source in ("npm:", "conda:")
        )
        pip = [package for package in self.install if not package.startswith(("npm:", "conda:"))]
        if (
            npm
            and not pip
            and "{python}" in self.command
            and not any(package.startswith("python") for package in conda)
        ):
            conda.append("python=3.12")
        return Bundle(tuple(pip), tuple(npm), tuple(conda))

    def launch(self, assignment: Assignment) -> Launch:
        bundle, prompt_file = self.bundle(), f"{FOLDER}.prompt"
        places = {"python": bundle.python, "bin": bundle.bin, "files": FOLDER, "prompt_file": prompt_file}
        values = vars(assignment) | places | {"root_url": assignment.root_url}

        def fill(text: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)

        written = {f"{FOLDER}/{name}": fill(text) for name, text in self.write.items()}
        return Launch(
            list(map(fill, self.command)),
            client_environment(assignment.base_url, assignment.api_key) | {k: fill(v) for k, v in self.env.items()},
            {**self._contents, **written, prompt_file: assignment.prompt},
            fill(self.stdin),
            list(map(fill, self.logs)),
        )

    def read_files(self, private: Collection[Path]) -> None:
        """Reads the files once, so that an edit to one does not change a run half-way."""
        self._contents = {}
        for path in self.files:
            if path in private:
                raise LongreinError(
                    f"harness.files names {path}, which the agent must not see, as it has the run's tasks, verifier, "
                    "config or results. Move what the agent needs into a file of its own."
                )
            # A module that this process has imported, as a verifier's helper, is no part of an agent in a sandbox.
            hidden = {place for place in (*private, *_imported_files()) if place not in path.parents}
            for file in files_under(path, hidden):
                self._contents[f"{FOLDER}/{file.relative_to(path.parent)}"] = file.read_bytes()


def _imported_files() -> list[Path]:
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)]
    return [Path(file) for file in files if isinstance(file, str)]
