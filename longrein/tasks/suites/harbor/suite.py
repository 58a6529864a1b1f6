"""Loading a folder of Harbor tasks."""

import dataclasses
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError, field_validator

from longrein.config.base import ConfigPath, describe
from longrein.redaction.masking import hide_variables
from longrein.runtime.files import read_text
from longrein.sandboxes.spec import IMAGE_WORKDIR, Build, SandboxSpec
from longrein.tasks.suite import TaskSuite
from longrein.tasks.suites.harbor.cheats import harbor_cheats
from longrein.tasks.suites.harbor.config import EnvironmentTable, TaskToml
from longrein.tasks.suites.harbor.folders import TaskFiles, find_tasks
from longrein.tasks.suites.harbor.rewards import RewardRule
from longrein.tasks.suites.harbor.verifier import TEST_COMMAND, HarborVerifier, SeparateSandbox
from longrein.tasks.task import Solution, Task
from longrein.telemetry.logs import warn_once
from longrein.types.errors import LongreinError

_CANARY = re.compile(r"(?i)\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*")
_VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")
_SOLUTION = "/solution/solve.sh"
_IDS_SHOWN = 5

_IdsByMessage = defaultdict[str, list[str]]


class HarborTasks(TaskSuite):
    """Tasks in Harbor's format, such as Terminal-Bench. Each is a folder with a task.toml, an instruction and tests."""

    source: ConfigPath
    """One task's folder, or a folder that has tasks anywhere under it."""
    pass_env: list[str] = []
    """The variables of this machine that a task may read with ${NAME}."""
    reward: str | dict[str, float] | None = None
    """The key of reward.json that is the reward, or a weight for each key that counts."""
    clean_copy: bool = False
    """Whether tests that would share the agent's sandbox run on a clean copy of its work, as a command does."""

    @field_validator("reward")
    @classmethod
    def _can_reward(cls, reward: str | dict[str, float] | None) -> str | dict[str, float] | None:
        if isinstance(reward, dict) and not any(weight > 0 for weight in reward.values()):
            raise ValueError("give at least one key a positive weight")
        return reward

    def load(self) -> list[Task]:
        """Make a task of each folder. If any cannot run, one error names them all."""
        folders = find_tasks(self.source)
        if not folders:
            raise LongreinError(f"{self.source} has no task.toml, in it or under it.")
        tasks = []
        problems: _IdsByMessage = defaultdict(list)
        warnings: _IdsByMessage = defaultdict(list)
        for task_id, folder in folders.items():
            if not self.wants(task_id):
                continue
            try:
                task = self._task(task_id, folder)
            except (LongreinError, OSError) as error:
                problems[str(error)].append(task_id)
                continue
            tasks.append(task)
            for warning in _warnings(task):
                warnings[warning].append(task_id)
        if problems:
            heading = f"These tasks in {self.source} cannot run. Name them in `exclude` to go on."
            lines = [f"{', '.join(ids)}: {problem}" for problem, ids in problems.items()]
            raise LongreinError("\n  ".join([heading, *lines]))
        for warning, ids in warnings.items():
            more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
            warn_once(f"{', '.join(ids[:_IDS_SHOWN])}{more}: {warning}")
        return tasks

    def _task(self, task_id: str, folder: Path) -> Task:
        config = _read_config(folder)
        if (folder / "trajectory.json").exists():
            raise LongreinError("Longrein does not support an agent's earlier context (trajectory.json).")
        sandbox = self._sandbox(config, config.environment, folder / "environment")
        files = _files_for_workdir(folder, config)
        verifier_sandbox, separate = self._separate_verifier(folder, config, files)
        if verifier_sandbox is not None:
            sandbox = dataclasses.replace(sandbox, verifier_network=False)
        verifier = self._verifier(folder, config, separate)
        return Task(
            id=task_id,
            prompt=_CANARY.sub("", read_text(folder / "instruction.md", "task's instruction")),
            verifier=verifier,
            files=files,
            metadata=config.metadata,
            sandbox=sandbox,
            verifier_sandbox=verifier_sandbox,
            setup=verifier.set_up,
            timeout=config.agent.timeout_sec,
            solution=self._solution(folder, config),
            cheats=harbor_cheats(verifier.rule),
        )

    def _verifier(self, folder: Path, config: TaskToml, separate: SeparateSandbox | None) -> HarborVerifier:
        rule = RewardRule({self.reward: 1.0} if isinstance(self.reward, str) else self.reward or {})
        tests = TaskFiles.of_scripts(folder, "tests")
        has_own_image = _verifier_has_own_image(folder, config)
        if not has_own_image and TEST_COMMAND not in tests:
            raise LongreinError("It has no tests/test.sh.")
        return HarborVerifier(
            config=config,
            tests=None if has_own_image else tests,
            env=self._resolved(config.verifier.env),
            rule=rule,
            separate=separate,
            clean_copy=self.clean_copy and separate is None,
            problem=rule.static_problem(tests),
        )

    def _separate_verifier(
        self, folder: Path, config: TaskToml, files: Mapping[str, bytes]
    ) -> tuple[SandboxSpec, SeparateSandbox] | tuple[None, None]:
        """Return the verifier's sandbox and its preparation, which are None unless the task asks for them."""
        if not config.verifier.is_separate:
            return None, None
        verifier_env = config.verifier.environment
        environment = verifier_env or config.environment
        if _verifier_has_own_image(folder, config):
            image = verifier_env.docker_image if verifier_env else None
            context = folder / "tests"
            separate = SeparateSandbox(files={}, healthcheck=verifier_env.healthcheck if verifier_env else None)
        else:
            image = config.environment.docker_image
            context = folder / "environment"
            separate = SeparateSandbox(files=files, healthcheck=environment.healthcheck)
        sandbox = self._sandbox(config, environment.model_copy(update={"docker_image": image}), context)
        return dataclasses.replace(sandbox, user=None, agent_network=False), separate

    def _sandbox(self, config: TaskToml, environment: EnvironmentTable, context: Path) -> SandboxSpec:
        if (context / "docker-compose.yaml").exists():
            raise LongreinError(f"Longrein does not support docker-compose ({context.name}/docker-compose.yaml).")
        if not environment.docker_image and not (context / "Dockerfile").is_file():
            raise LongreinError(f"It has neither a docker_image nor {context.name}/Dockerfile.")
        return SandboxSpec(
            image=environment.docker_image or Build(context, environment.build_timeout_sec),
            workdir=environment.workdir or IMAGE_WORKDIR,
            user=config.agent.user_name,
            env=self._resolved(environment.env),
            memory_mb=environment.memory_mb,
            disk_mb=environment.storage_mb,
            cpus=environment.cpus,
            gpus=environment.gpus,
            entrypoint=True,
            agent_network=environment.allows_network(config.agent),
            verifier_network=environment.allows_network(config.verifier),
        )

    def _solution(self, folder: Path, config: TaskToml) -> Solution | None:
        files = TaskFiles.of_scripts(folder, "solution")
        if _SOLUTION not in files:
            return None
        env = {"DEBIAN_FRONTEND": "noninteractive", **self._resolved(config.solution.env)}
        return Solution(f"bash -c {_SOLUTION}", files, env)  # So bash also runs a script that has no #! line.

    def _resolved(self, env: Mapping[str, str]) -> dict[str, str]:
        """Fill in each ${NAME}. Only what `pass_env` names is read, or a downloaded task could ask for any secret."""
        resolved = dict(env)
        for key, value in env.items():
            variable = _VARIABLE.fullmatch(value)
            if variable is None:
                continue
            name = variable["name"]
            if name in self.pass_env and name in os.environ:
                resolved[key] = os.environ[name]
                hide_variables({name: os.environ[name]}, "tasks.pass_env")
            elif variable["default"] is not None:
                resolved[key] = variable["default"]
            else:
                raise LongreinError(f"It needs the variable {name}. Set that, and name it in tasks.pass_env.")
        return resolved


def _read_config(folder: Path) -> TaskToml:
    try:
        return TaskToml.model_validate(tomllib.loads(read_text(folder / "task.toml", "task's config")))
    except tomllib.TOMLDecodeError as error:
        raise LongreinError(f"task.toml is not valid TOML: {error}") from error
    except ValidationError as error:
        raise LongreinError("task.toml: " + describe(error).replace("\n  ", "; ")) from error


def _files_for_workdir(folder: Path, config: TaskToml) -> Mapping[str, bytes]:
    """Return the files for the work folder: the `environment` folder of a task with an image and no Dockerfile."""
    if config.environment.docker_image and not (folder / "environment/Dockerfile").exists():
        return TaskFiles.of_environment(folder)
    return {}


def _verifier_has_own_image(folder: Path, config: TaskToml) -> bool:
    """Return whether the verifier has an image of its own, which then has the tests in it."""
    if not config.verifier.is_separate:
        return False
    if config.verifier.environment is not None and config.verifier.environment.docker_image:
        return True
    return any((folder / "tests" / name).is_file() for name in ("Dockerfile", "docker-compose.yaml"))


def _warnings(task: Task) -> list[str]:
    verifier = task.verifier
    assert isinstance(verifier, HarborVerifier)
    warnings = [f"{key} in task.toml is ignored, as it is by Harbor." for key in verifier.config.ignored_keys()]
    if not task.prompt.strip():
        warnings.append("instruction.md is empty.")
    if verifier.problem is not None:
        warnings.append(f"No episode will be played. {verifier.problem}")
    return warnings
