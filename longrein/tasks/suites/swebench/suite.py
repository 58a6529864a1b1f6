"""The suite: it tells which set each row is from, and makes a task of it."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pydantic import PositiveFloat

from longrein.config.base import ConfigPath, MayHoldKeys, Timeout
from longrein.data.rows import Row, Source, load_rows
from longrein.runtime.extras import require
from longrein.runtime.files import atomically
from longrein.sandboxes.spec import SandboxSpec
from longrein.tasks.suite import TaskSuite
from longrein.tasks.suites.swebench import repository
from longrein.tasks.suites.swebench.cheats import Cheats
from longrein.tasks.suites.swebench.instance import Instance, ReadOptions, UngradableError
from longrein.tasks.suites.swebench.patches import paths_in
from longrein.tasks.suites.swebench.prompt import prompt_for
from longrein.tasks.suites.swebench.protection import PROTECTED_NAMES, Protection
from longrein.tasks.suites.swebench.sets import (
    r2e_gym,
    swe_bench,
    swe_bench_pro,
    swe_gym,
    swe_rebench,
    swe_rebench_v2,
    swe_smith,
)
from longrein.tasks.suites.swebench.verifier import SweVerifier
from longrein.tasks.task import Task
from longrein.telemetry.logs import log
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import LongreinError


class _TaskSetReader(Protocol):
    """A module of `sets/`, which reads the rows of one set."""

    NAME: str

    @property
    def OPTIONS(self) -> tuple[str, ...]:
        """The settings that it uses, of those that not every set does."""

    def recognizes(self, row: Row) -> bool: ...

    def read(self, row: Row, options: ReadOptions) -> Instance: ...


_SETS: tuple[_TaskSetReader, ...] = (r2e_gym, swe_bench_pro, swe_rebench_v2, swe_rebench, swe_smith, swe_gym, swe_bench)
"""The sets, of which the first that recognizes a row reads it."""
_METADATA = ("repo", "repo_name", "version", "difficulty", "created_at", "language", "repo_language")


class SweBench(TaskSuite):
    """Issues to fix in real repositories, from SWE-bench, SWE-bench Pro, SWE-Gym, SWE-rebench, SWE-smith or R2E-Gym.

    A row's columns tell which set it is from, and its patch gets the verdict of that set's own harness.
    """

    source: Source
    """A file, a folder or a dataset on the hub that has the rows."""
    split: str | None = None
    """The split to read, if the source is a dataset or a folder that has several."""
    image: str | None = None
    """An image in place of a row's own.

    `{id}` stands for the row's id, and `{id_1776}` and `{id_s}` for that with `_1776_` or `_s_` in place of `__`.
    """
    checkout: ConfigPath | None = None
    """A clone of the harness of SWE-bench Pro or SWE-rebench V2, which has their scripts and parsers."""
    test_command: MayHoldKeys[str | None] = None
    """The test command for rows that do not say how they are tested. The test files are added to it."""
    skip_ungradable: bool = False
    """Whether to leave out rows that cannot be graded, such as those with no image, instead of refusing them."""
    protect: list[str] = PROTECTED_NAMES
    """Names of files that could forge a test's result. Changes to them stay out of the patch, as do the tests."""
    timeout: Timeout[PositiveFloat] = 1800
    """The seconds that the tests may take."""

    def load(self) -> list[Task]:
        """Make a task of each row."""
        require("swebench", "swebench", "Grading these tasks")
        skipped: dict[str, list[str]] = defaultdict(list)
        tasks = load_rows(self.source, self.split, lambda row, number: self._read_row(row, skipped))
        for reason, ids in skipped.items():
            log.warning(f"Left out {len(ids)} of the rows of {self.source}, such as {ids[0]}: {reason}")
        return tasks

    def input_files(self) -> list[Path]:
        """Return the files of the source, and the checkout."""
        return [*super().input_files(), *([self.checkout] if self.checkout else [])]

    def write_results(self, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
        """Write the patches as the official tool reads them.

        It takes one for each instance, so each further sample gets a file of its own.
        """
        patches: dict[str | None, list[str]] = defaultdict(list)
        for episode in episodes:
            patches[episode.settings.task].append(episode.outcome.logs.get("patch", ""))
        for sample in range(max(map(len, patches.values()), default=0)):
            rows = (
                {"instance_id": name, "model_name_or_path": model, "model_patch": samples[sample]}
                for name, samples in patches.items()
                if sample < len(samples)
            )
            folder.mkdir(exist_ok=True)
            with atomically(folder / (f"predictions-{sample + 1}.jsonl" if sample else "predictions.jsonl")) as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _read_row(self, row: Row, skipped: dict[str, list[str]]) -> Task | None:
        """Return a task, or None for a row that is left out. An ungradable one is noted in `skipped`, by reason."""
        instance_id = str(row.get("instance_id") or (r2e_gym.id_of(row) if r2e_gym.recognizes(row) else ""))
        if not self.wants(instance_id):
            return None
        try:
            return self._task(self._instance(row), row)
        except UngradableError as error:
            if self.skip_ungradable:
                skipped[str(error)].append(instance_id)
                return None
            raise LongreinError(
                f"{instance_id} cannot be graded: {error} To leave out all such rows, set `skip_ungradable = true`."
            ) from error

    def _instance(self, row: Row) -> Instance:
        task_set = next((candidate for candidate in _SETS if candidate.recognizes(row)), None)
        if task_set is None:
            raise LongreinError(
                f"its columns ({', '.join(row)}) are those of none of {', '.join(known.NAME for known in _SETS)}. "
                "It needs FAIL_TO_PASS, or R2E-Gym's expected_output_json."
            )
        for setting in ("checkout", "test_command"):
            if getattr(self, setting) is not None and setting not in task_set.OPTIONS:
                raise LongreinError(f"it is a row of {task_set.NAME}, which has no use for `{setting}`. Remove that.")
        instance = task_set.read(
            row, ReadOptions(image=self.image, test_command=self.test_command, checkout=self.checkout)
        )
        if not instance.issue.strip():
            raise UngradableError("its problem_statement is empty.")
        if not instance.expected.fail_to_pass:
            raise UngradableError("it lists no test that the fix makes pass, so doing nothing would score.")
        return instance

    def _task(self, instance: Instance, row: Row) -> Task:
        protection = Protection(names=self.protect, test_files=instance.test_files, gold_paths=paths_in(instance.patch))
        spec = SandboxSpec(image=instance.image, workdir=instance.workdir, user="root", env=instance.env)
        return Task(
            id=instance.id,
            prompt=prompt_for(instance.issue, instance.workdir),
            verifier=SweVerifier(instance=instance, protection=protection, timeout=self.timeout),
            metadata={key: row[key] for key in _METADATA if key in row},
            sandbox=spec,
            verifier_sandbox=spec,
            setup=functools.partial(repository.prepare_for_agent, instance),
            solution=repository.gold_solution(instance),
            benchmark="swebench",
            cheats=Cheats(instance),
        )
