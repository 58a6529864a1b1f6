"""The tasks that a config names: those for training, and those that are held out."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from longrein.orchestrator.config import EvalConfig, RunConfig
from longrein.rollout.evaluation import HeldOutSet
from longrein.tasks.suite import TaskSuite, named
from longrein.tasks.task import Task
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import LongreinError


def suites_of(config: RunConfig) -> list[TaskSuite]:
    """List every suite in the config, the one for training first."""
    return [*filter(None, [config.tasks]), *held_out_suites(config).values()]


def held_out_suites(config: RunConfig) -> dict[str, TaskSuite]:
    """Return each held-out suite by the name of its set, which is empty for `[eval.tasks]`."""
    sets = config.eval.sets_by_name if config.eval else {}
    return {name: settings.tasks for name, settings in sets.items()}


def tasks_of(config: RunConfig) -> tuple[list[Task], list[Task]]:
    """Load the training tasks and the held-out tasks."""
    return config.tasks.chosen() if config.tasks else [], tasks_in(held_out_sets(config))


def tasks_in(sets: Sequence[HeldOutSet]) -> list[Task]:
    """List the tasks of all the sets."""
    return [task for held_out in sets for task in held_out.tasks]


def held_out_sets(config: RunConfig) -> list[HeldOutSet]:
    """Load the held-out sets. The ids of a named set begin with its name, since two sets may share ids."""
    sets = []
    for name, settings in (config.eval.sets_by_name if config.eval else {}).items():
        if name:
            tasks = settings.tasks.with_id_prefix(f"{name}/").chosen()
            tasks = [dataclasses.replace(named(task, name), id=f"{name}/{task.id}") for task in tasks]
        else:
            tasks = settings.tasks.chosen()
        sets.append(
            HeldOutSet(
                name=name,
                tasks=tasks,
                samples=settings.samples,
                temperature=settings.temperature,
                pass_mark=settings.pass_mark,
                overrides=settings.overrides,
            )
        )
    return sets


def for_evaluation(config: RunConfig) -> RunConfig:
    """Return the config with only the tasks that `longrein eval` takes: the held-out ones, or else `[tasks]`."""
    held_out = config.eval or EvalConfig()
    if not held_out.sets_by_name:
        held_out = held_out.model_copy(update={"tasks": config.tasks})
    return config.model_copy(update={"eval": held_out, "tasks": None, "online": None})


def write_results(config: RunConfig, episodes: Sequence[EpisodeRecord], model: str, folder: Path) -> None:
    """Have each held-out suite write its benchmark's own files, from its episodes under the ids that it gave them."""
    for name, suite in held_out_suites(config).items():
        if not name:
            suite.write_results(episodes, model, folder)
            continue
        set_episodes = []
        for episode in episodes:
            set_name, _, task_id = str(episode.settings.task).partition("/")
            if set_name == name:
                set_episodes.append(replace(episode, settings=replace(episode.settings, task=task_id)))
        (folder / "sets" / name).mkdir(parents=True, exist_ok=True)
        suite.with_id_prefix(f"{name}/").write_results(set_episodes, model, folder / "sets" / name)


def refuse_overlap(training: list[Task], held_out: list[Task]) -> None:
    """Raise if a held-out task has the prompt, image and files of a training task."""

    def content(task: Task) -> object:
        return task.prompt, task.sandbox.image, tuple(sorted(task.files.items()))

    trained = {content(task): task for task in training}
    repeated = [task for task in held_out if content(task) in trained]
    if repeated:
        example = repeated[0]
        raise LongreinError(
            f"{len(repeated)} of the evaluation tasks are training tasks too: {example.id!r} has the prompt and "
            f"files of {trained[content(example)].id!r}. Remove them, or set eval.allow_overlap = true."
        )
