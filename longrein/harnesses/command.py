"""Any command as a harness."""

import re
from functools import cached_property
from pathlib import Path

from pydantic import Field, field_validator

from longrein.core.config import ConfigPath
from longrein.harnesses.harness import FOLDER, Assignment, Harness, Launch
from longrein.sandboxes.bundles import Bundle


class CommandHarness(Harness):
    command: list[str] = Field(min_length=1)
    """The program and its arguments. No shell reads them, so a prompt stays text."""
    env: dict[str, str] = {}
    files: list[ConfigPath] = []
    """Files and folders to copy into `{files}`."""
    install: list[str] = []
    """PyPI packages for `{python}`."""

    @field_validator("files")
    @classmethod
    def _check_files(cls, paths: list[Path]) -> list[Path]:
        for path in paths:
            if not path.exists():
                raise ValueError(f"{path} does not exist")
        if len({path.name for path in paths}) < len(paths):
            raise ValueError("two of these have the same name, and they go into one folder")
        return paths

    def bundle(self) -> Bundle:
        return Bundle(tuple(self.install))

    def launch(self, assignment: Assignment) -> Launch:
        prompt_file = f"{FOLDER}.prompt"
        values = {
            **vars(assignment),
            "python": self.bundle().python,
            "files": FOLDER,
            "prompt_file": prompt_file,
        }

        def fill(text: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)

        env = {"OPENAI_BASE_URL": assignment.base_url, "OPENAI_API_KEY": assignment.api_key}
        env |= {name: fill(value) for name, value in self.env.items()}
        return Launch(list(map(fill, self.command)), env, {**self._contents, prompt_file: assignment.prompt})

    @cached_property
    def _contents(self) -> dict[str, bytes]:
        """Read once, so that an edit to a file does not change a run half-way."""
        return {
            f"{FOLDER}/{file.relative_to(path.parent)}": file.read_bytes()
            for path in self.files
            for file in (path, *path.rglob("*"))
            if file.is_file()
        }
