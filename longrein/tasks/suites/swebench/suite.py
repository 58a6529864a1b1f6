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
from longrein.tasks.suites.swebench.instance import Instance, Options, UngradableError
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


class _Set(Protocol):
    NAME: str

    @property
    def OPTIONS(self) -> tuple[str, ...]:
        """The settings that it uses, of those that not every set does."""

    def recognises(self, row: Row) -> bool: ...

    def read(self, row: Row, options: Options) -> Instance: ...


_SETS: tuple[_Set, ...] = (r2e_gym, swe_bench_pro, swe_rebench_v2, swe_rebench, swe_smith, swe_gym, swe_bench)
"""The first that recognises a row reads it."""
_METADATA = ("repo", "repo_name", "version", "difficulty", "created_at", "language", "repo_language")


class SweBench(TaskSuite):
    source: Source
    split: str | None = None
    image: str | None = None
    """In place of a row's own. `{id}`, `{id_1776}` and `{id_s}` are its id, with `__` as it is, `_1776_` or `_s_`."""
    checkout: ConfigPath | None = None
    """A clone of the harness of SWE-bench Pro or SWE-rebench V2, which has their scripts and parsers."""
    test_command: MayHoldKeys[str | None] = None
    """For rows that do not say how they are tested. The test files follow it."""
    skip_ungradable: bool = False
    """Leaves out the rows that cannot be graded, such as those with no image, instead of refusing them."""
    protect: list[str] = PROTECTED_NAMES
    """Names of files that could forge a test's result. Changes to them stay out of the patch, as do the tests."""
    timeout: Timeout[PositiveFloat] = 1800
    """Seconds for the tests."""

    def load(self) -> list[Task]:
        require("swebench", "swebench", "Grading these tasks")
        skipped: dict[str, list[str]] = defaultdict(list)
        tasks = load_rows(self.source, self.split, lambda row, number: self._read_row(row, skipped))
        for reason, ids in skipped.items():
            log.warning(f"Left out {len(ids)} of the rows of {self.source}, such as {ids[0]}: {reason}")
        return tasks

    def input_files(self) -> list[Path]:
        return [*super().input_files(), *([self.checkout] if self.checkout else [])]

    def write_results(self, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
        """The official tool takes one patch for each instance, so each further sample gets a file of its own."""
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
        """Adds the id of a row that it leaves out to `skipped`, under the reason."""
        instance_id = str(row.get("instance_id") or (r2e_gym.id_of(row) if r2e_gym.recognises(row) else ""))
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
        task_set = next((candidate for candidate in _SETS if candidate.recognises(row)), None)
        if task_set is None:
            raise LongreinError(
                f"its columns ({', '.join(row)}) are those of none of {', '.join(known.NAME for known in _SETS)}. "
                "It needs FAIL_TO_PASS, or R2E-Gym's expected_output_json."
            )
        for setting in ("checkout", "test_command"):
            if getattr(self, setting) is not None and setting not in task_set.OPTIONS:
                raise LongreinError(f"it is a row of {task_set.NAME}, which has no use for `{setting}`. Remove that.")
        instance = task_set.read(row, Options(self.image, self.test_command, self.checkout))
        if not instance.issue.strip():
            raise UngradableError("its problem_statement is empty.")
        if not instance.expected.fail_to_pass:
            raise UngradableError("it lists no test that the fix makes pass, so doing nothing would score.")
        return instance

    def _task(self, instance: Instance, row: Row) -> Task:
        protection = Protection(self.protect, instance.test_files, paths_in(instance.patch))
        spec = SandboxSpec(image=instance.image, workdir=instance.workdir, user="root", env=instance.env)
        return Task(
            id=instance.id,
            prompt=prompt_for(instance.issue, instance.workdir),
            verifier=SweVerifier(instance, protection, self.timeout),
            metadata={key: row[key] for key in _METADATA if key in row},
            sandbox=spec,
            verifier_sandbox=spec,
            setup=functools.partial(repository.prepare_for_agent, instance),
            solution=repository.gold_solution(instance),
            benchmark="swebench",
            cheats=Cheats(instance),
        )
