"""Terminal-Bench, and any other folder of Harbor tasks."""

import asyncio
import dataclasses
import functools
import json
import os
import re
import time
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from longrein.core.config import ConfigPath, describe
from longrein.core.errors import Fault, LongreinError
from longrein.core.files import read_text
from longrein.sandboxes.sandbox import Executable, Sandbox, SandboxError, our_doing
from longrein.sandboxes.spec import IMAGE_WORKDIR, Build, SandboxSpec
from longrein.tasks.suite import TaskSuite
from longrein.tasks.suites.harbor_config import Artifact, Environment, Healthcheck, TaskToml
from longrein.tasks.task import Attempt, Score, Solution, Task

_CANARY = re.compile(r"(?i)\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*")
_LOGS = "/logs/agent /logs/verifier /logs/artifacts"
_VERIFIER_SECONDS = 600


class HarborTasks(TaskSuite):
    source: ConfigPath
    """One task's folder, or a folder that has tasks anywhere under it."""
    pass_env: list[str] = []
    """The variables of this machine that a task may read with ${NAME}."""

    def load(self) -> list[Task]:
        found = {path.parent for path in self.source.rglob("task.toml")}
        folders = sorted(folder for folder in found if not found.intersection(folder.parents))
        if not folders:
            raise LongreinError(f"{self.source} has no task.toml, in it or under it.")
        tasks, problems = [], []
        for folder in filter(lambda folder: self.wants(folder.name), folders):
            try:
                tasks.append(self._task(folder))
            except ValidationError as error:
                problems.append(f"{folder / 'task.toml'}: {describe(error)}")
            except (LongreinError, tomllib.TOMLDecodeError, OSError) as error:
                problems.append(f"{folder}: {error}")
        if problems:
            raise LongreinError("\n  ".join(["These tasks cannot run. Name them in `exclude` to go on.", *problems]))
        return tasks

    def _task(self, folder: Path) -> Task:
        config = TaskToml.model_validate(tomllib.loads(read_text(folder / "task.toml", "task's config")))
        environment, verifier = config.environment, config.verifier
        spec = self._spec(environment, folder / "environment", config)
        separate, has_tests = self._verifier_spec(folder, config)
        if separate is not None:
            spec = dataclasses.replace(spec, verifier_network=False)
        if not has_tests and not (folder / "tests/test.sh").is_file():
            raise LongreinError("it has no tests/test.sh.")
        solution = None
        if (folder / "solution/solve.sh").is_file():
            files = _Folder(folder / "solution", "/solution")
            solution = Solution("/solution/solve.sh", files, self._resolved(config.solution.env))
        prebuilt_only = isinstance(spec.image, str) and not (folder / "environment/Dockerfile").exists()
        return Task(
            folder.name,
            _CANARY.sub("", read_text(folder / "instruction.md", "task's instruction")),
            _Tests(config, None if has_tests else _Folder(folder / "tests", "/tests"), self._resolved(verifier.env)),
            _Folder(folder / "environment", ".") if prebuilt_only else {},
            config.metadata,
            spec,
            separate,
            functools.partial(_set_up, environment.healthcheck, None if separate else verifier.user_name),
            config.agent.timeout_sec,
            solution,
        )

    def _verifier_spec(self, folder: Path, config: TaskToml) -> tuple[SandboxSpec | None, bool]:
        """None if it shares the agent's sandbox. Also whether its image has the tests in it."""
        own = config.verifier.environment
        if own is None and config.verifier.environment_mode != "separate":
            return None, False
        image = own.docker_image if own else None
        has_tests = bool(image) or (folder / "tests/Dockerfile").exists()
        image, context = (image, "tests") if has_tests else (config.environment.docker_image, "environment")
        spec = self._spec(
            (own or config.environment).model_copy(update={"docker_image": image}), folder / context, config
        )
        return dataclasses.replace(spec, user=None, agent_network=False), has_tests

    def _spec(self, environment: Environment, folder: Path, config: TaskToml) -> SandboxSpec:
        if any(folder.glob("docker-compose.y*ml")):
            raise LongreinError("Longrein does not support docker-compose.")
        if not environment.docker_image and not (folder / "Dockerfile").is_file():
            raise LongreinError(f"it has neither a docker_image nor {folder.name}/Dockerfile.")
        return SandboxSpec(
            environment.docker_image or Build(folder, environment.build_timeout_sec),
            environment.workdir or IMAGE_WORKDIR,
            config.agent.user_name,
            self._resolved(environment.env),
            environment.memory_mb,
            environment.storage_mb,
            environment.cpus,
            environment.gpus,
            entrypoint=True,
            agent_network=environment.allows_network(config.agent),
            verifier_network=environment.allows_network(config.verifier),
        )

    def _resolved(self, env: Mapping[str, str]) -> dict[str, str]:
        """A downloaded task could otherwise ask for any secret that this machine has."""
        resolved = dict(env)
        for key, value in env.items():
            if wanted := re.fullmatch(r"\$\{([^}:]+)(?::-(.*))?\}", value):
                found = os.environ.get(wanted[1], wanted[2]) if wanted[1] in self.pass_env else wanted[2]
                if found is None:
                    raise LongreinError(f"it needs the variable {wanted[1]}. Set that, and name it in tasks.pass_env.")
                resolved[key] = found
        return resolved


@dataclass(frozen=True, eq=False)
class _Folder(Mapping[str, bytes]):
    """A host folder's files by their paths in a sandbox. They are read when needed, as a task set can be large."""

    folder: Path
    inside: str

    def __iter__(self) -> Iterator[str]:
        return (
            f"{self.inside}/{path.relative_to(self.folder)}"
            for path in sorted(self.folder.rglob("*"))
            if path.is_file()
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> bytes:
        path = self.folder / name.removeprefix(f"{self.inside}/")
        if path.suffix == ".sh":  # A checkout on Windows gives it line ends that no shell takes.
            return Executable(path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        return (Executable if os.access(path, os.X_OK) else bytes)(path.read_bytes())


async def _set_up(check: Healthcheck | None, verifier_user: str | None, sandbox: Sandbox) -> None:
    await sandbox.write({}, user=verifier_user)  # Raises if there is no such user.
    await sandbox.run(["sh", "-c", f"mkdir -p {_LOGS} && chmod 777 {_LOGS}"], timeout=60, user="root")
    started, failures = time.monotonic(), 0
    while check is not None:
        starting = time.monotonic() - started < check.start_period_sec
        # Its own `timeout`, since the sandbox's would also end the service that it waits for.
        probe = ["timeout", str(check.timeout_sec), "sh", "-c", check.command]
        if (result := await sandbox.run(probe, timeout=check.timeout_sec + 10)).succeeded:
            return
        if (failures := failures + (not starting)) >= check.retries:
            raise Fault(f"The task's health check failed: {result.output[-300:]}")
        await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)


@dataclass(frozen=True)
class _Tests:
    config: TaskToml
    files: _Folder | None
    """None if the verifier's image has them."""
    env: dict[str, str]

    async def score(self, attempt: Attempt) -> Score:
        assert attempt.sandbox is not None
        if attempt.task.verifier_sandbox is None:
            return await self._run(attempt.sandbox)
        files: dict[str, bytes] = {}
        for each in ("/logs/artifacts", *self.config.artifacts):
            artifact = Artifact(source=each) if isinstance(each, str) else each
            files |= await attempt.sandbox.collect([artifact.source], artifact.exclude)
        async with attempt.fresh_sandbox() as sandbox:
            verifier = self.config.verifier
            with our_doing("The verifier's sandbox cannot be set up"):
                await _set_up(
                    (verifier.environment or self.config.environment).healthcheck, verifier.user_name, sandbox
                )
            await sandbox.write(files, user="root")
            return await self._run(sandbox)

    async def _run(self, sandbox: Sandbox) -> Score:
        verifier = self.config.verifier
        # By the supervisor, since the agent may have replaced `rm`.
        await sandbox.clear(["/logs/verifier", *(["/tests"] if self.files is not None else [])])
        await sandbox.write(self.files or {}, user="root")
        result = await sandbox.run(
            ["bash", "-c", "chmod +x /tests/test.sh 2>/dev/null; /tests/test.sh"],
            timeout=verifier.timeout_sec or _VERIFIER_SECONDS,
            env=self.env,
            user=verifier.user_name,
        )
        written = await sandbox.collect(["/logs/verifier/reward.json", "/logs/verifier/reward.txt"])
        if result.limit or not written:
            return Score(0.0, {"no_reward_file": float(not written)}, result.output)
        rewards = _rewards(written[min(written)])
        if len(rewards) > 1 and "reward" not in rewards:
            raise Fault(f'reward.json has {", ".join(rewards)}. With several keys, one must be "reward".')
        reward = rewards.pop("reward") if "reward" in rewards else next(iter(rewards.values()))
        return Score(reward, {**rewards, "no_reward_file": 0.0}, result.output)


def _rewards(content: bytes) -> dict[str, float]:
    try:
        value = json.loads(content) if content.lstrip().startswith(b"{") else {"reward": content}
        if rewards := {name: float(number) for name, number in value.items()}:
            return rewards
    except (ValueError, TypeError):
        pass
    raise SandboxError(f"The reward file holds no reward: {content[:200]!r}")
