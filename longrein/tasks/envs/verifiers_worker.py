"""The process that runs an environment written for `verifiers`. It imports nothing of Longrein.

`verifiers` pins its own openai and mcp, so this may run in another Python, and its graders need the main thread for
their signals. It writes one JSON line with the tasks, or an error, and serves until its standard input closes.

An episode is one connection to its Unix socket, in JSON lines. Longrein sends {"task": index}. The environment calls
the model at a port of this process, and each call goes to Longrein as {"request": body}, which answers with a
completion, or with null if the model has no turns left. The last line has "reward" and "metrics", or "error".
"""

import asyncio
import contextlib
import contextvars
import faulthandler
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import logging
import os
import re
import shutil
import sys
import traceback
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

_LONGEST_LINE = 2**30
_BLOCKED_SECONDS = 300
_KEY_VARIABLE = "LONGREIN_VERIFIERS_KEY"
"""A variable that is never set. Without a name of ours, `verifiers` would send the user's key for its own service."""
_ERRORS_OF_INPUT = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, NameError, ArithmeticError)
_INPUT_ERROR_NAME = re.compile(r"\b(Value|JSONDecode|Key|Index|Type|Attribute|Syntax|Name|ZeroDivision)Error\b")
_NO_CONTEXT = {"message": "This model's maximum context length is used up.", "code": "context_length_exceeded"}
_rubric_errors = contextvars.ContextVar[list[BaseException]]("rubric_errors")


class RolloutError(Exception):
    """An error that `verifiers` recorded for a rollout, in place of raising it."""


class RubricErrors(logging.Handler):
    """Collects what reward functions raise.

    A rubric logs such an error and counts it as 0, but a judge's outage must not become a reward.
    """

    def emit(self, record: logging.LogRecord) -> None:
        """Keep the error that is being logged, unless the model's answer could have caused it."""
        error = sys.exception()
        if error and "Error calling reward function" in record.getMessage() and not isinstance(error, _ERRORS_OF_INPUT):
            _rubric_errors.get([]).append(error)


class ClassicEnvironment:
    """A package with `load_environment`, for verifiers before 0.4."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        import verifiers

        self._env = verifiers.load_environment(name, **settings["args"])
        logging.getLogger("verifiers").addHandler(RubricErrors())
        if self._env.rubric.has_group_rewards:
            raise ValueError("It has a reward function of a whole group, and Longrein scores each episode by itself.")
        if settings["split"] == "eval":
            self._inputs = self._env.get_eval_dataset().to_list()
        else:
            self._inputs = self._env.get_dataset().to_list()
        self.rows = [{key: value for key, value in row.items() if key != "example_id"} for row in self._inputs]

    @contextlib.asynccontextmanager
    async def serving(self, url: str) -> AsyncIterator[None]:
        """Point the environment at the model server of this process, for the length of the block."""
        from verifiers.clients import resolve_client
        from verifiers.types import ClientConfig

        # A call waits for as long as Longrein's queues take.
        config = ClientConfig(api_base_url=url, api_key_var=_KEY_VARIABLE, timeout=10**7, max_retries=0)
        self._client = resolve_client(config)
        yield

    async def roll_out(self, index: int, model: str) -> dict[str, Any]:
        """Run one task to its end, and return its reward and metrics."""
        _rubric_errors.set([])
        output = await self._env.run_rollout(self._inputs[index], self._client, model, {})
        errors = _rubric_errors.get()
        if errors:
            raise errors[0]
        if output.get("error"):
            raise RolloutError(output.get("long_error_chain") or output["error"])
        return {"reward": output["reward"], "metrics": output["metrics"]}


class TasksetEnvironment:
    """A package that exports a `Taskset`, for `verifiers.v1`."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        from verifiers.v1.utils.loaders import default_harness_id, load_environment, resolve_env_config

        if settings["split"]:
            raise ValueError("A taskset chooses its split by a setting of its own, such as args.taskset.split.")
        table = settings["args"] | {"taskset": settings["args"].get("taskset", {}) | {"id": name}}
        harnesses = resolve_env_config(table).agent_harnesses()
        if len(harnesses) > 1:
            raise ValueError(f"It has the agents {', '.join(harnesses)}, and an episode here has one reward.")
        [role] = harnesses
        agent = dict(table.get(role, {}))
        on_this_machine = "runtime" not in agent
        # The defaults of verifiers are a shell, in a sandbox of its paid service.
        if "harness" not in agent and default_harness_id(name) == "bash":
            agent["harness"] = {"id": "null"}
        agent.setdefault("runtime", {"type": "subprocess"})
        config = resolve_env_config(table | {role: agent})
        self._env = load_environment(config)
        self._tasks = self._list_tasks(settings["limit"])
        if on_this_machine and self._needs_container(config.agent_harnesses()[role]):
            raise ValueError(
                f'It runs commands, which may be the model\'s. Set args.{role}.runtime.type to "docker", or to '
                '"subprocess" to run them on this machine with no sandbox.'
            )
        self.rows = [task.data.model_dump(mode="json", exclude={"idx"}, exclude_defaults=True) for task in self._tasks]

    def _list_tasks(self, limit: int | None) -> list[Any]:
        taskset = self._env.taskset
        if taskset.bounded:
            return list(taskset)
        if limit is None:
            raise ValueError("It makes tasks without end. Set `limit` to the number to take.")
        return list(taskset.take(limit))

    def _needs_container(self, harness: Any) -> bool:
        from verifiers.v1.utils.loaders import harness_class

        if harness_class(harness.id).EXECUTES_CODE or any(task.data.image for task in self._tasks):
            return True
        # A hook that takes the runtime may run what the model wrote.
        return any(
            task.NEEDS_CONTAINER
            or "finalize" in vars(type(task))
            or any(
                "runtime" in inspect.signature(hook).parameters for hook in task.hooks("reward") + task.hooks("metric")
            )
            for task in self._tasks[:1]
        )

    @contextlib.asynccontextmanager
    async def serving(self, url: str) -> AsyncIterator[None]:
        """Point the environment at the model server of this process, for the length of the block."""
        from verifiers.v1.configs.client import EvalClientConfig

        self._client = EvalClientConfig(base_url=url, api_key_var=_KEY_VARIABLE)
        async with self._env.serving():
            yield

    async def roll_out(self, index: int, model: str) -> dict[str, Any]:
        """Run one task to its end, and return its reward and metrics."""
        from verifiers.v1.clients import ModelContext

        episode = await self._env.run_episode(self._tasks[index], ModelContext(model=model, client=self._client))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RolloutError("; ".join(f"{error.type}: {error.message}" for error in errors))
        if len(episode.traces) > 1:
            raise RolloutError(f"It ran its agent {len(episode.traces)} times, and an episode here has one reward.")
        [trace] = episode.traces
        if trace.stop_condition in ("setup_timeout", "finalize_timeout", "scoring_timeout"):
            raise RolloutError(trace.stop_condition)
        rewards = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        metrics = {name: value for name, value in trace.metrics.items() if value is not None}
        return {"reward": trace.reward, "metrics": rewards | metrics}


class RolloutConnection:
    """The connection to Longrein for one rollout."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._completions = asyncio.Queue[Any]()
        self._one_call = asyncio.Lock()

    def send(self, message: dict[str, Any]) -> None:
        """Send one JSON line."""
        self._writer.write(json.dumps(message, default=float).encode() + b"\n")

    async def call_model(self, request: dict[str, Any]) -> Any:
        """Pass a chat request on, and return its completion, or None if the model has no turns left."""
        async with self._one_call:
            self.send({"request": request})
            return await self._completions.get()

    async def listen(self) -> None:
        """Queue the completions that arrive, until Longrein hangs up."""
        with contextlib.suppress(ConnectionError):
            async for line in self._reader:
                self._completions.put_nowait(json.loads(line))
        self._completions.put_nowait(None)


class RolloutServer:
    """Runs a rollout for each connection, and passes the environment's model calls to the right one."""

    def __init__(self, environment: ClassicEnvironment | TasksetEnvironment) -> None:
        self._environment = environment
        self._episodes: dict[str, RolloutConnection] = {}
        """The open rollouts, by the model name that each one's calls carry."""

    async def run_episode(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection. Its rollout is cancelled when it closes."""
        index = json.loads(await reader.readline())["task"]
        model = uuid.uuid4().hex
        episode = RolloutConnection(reader, writer)
        self._episodes[model] = episode
        rollout = asyncio.create_task(self._roll_out(episode, index, model))
        await episode.listen()
        rollout.cancel()
        del self._episodes[model]
        writer.close()

    async def _roll_out(self, episode: RolloutConnection, index: int, model: str) -> None:
        try:
            episode.send(await self._environment.roll_out(index, model))
        except (Exception, SystemExit) as error:  # noqa: BLE001  # Longrein decides whose failure it is.
            message = f"{type(error).__name__}: {error}"
            of_input = isinstance(error, _ERRORS_OF_INPUT) or _INPUT_ERROR_NAME.search(message) is not None
            episode.send({"error": message, "of_input": of_input})

    async def complete(self, call: Any) -> Any:
        """Answer the environment's `POST /v1/chat/completions`."""
        from aiohttp import web

        request = await call.json()
        episode = self._episodes.get(request.get("model"))
        if episode is None:
            return web.json_response({"error": {"message": "Only the rollout's own model is served."}}, status=404)
        is_stream = request.pop("stream", False)
        request.pop("stream_options", None)
        completion = await episode.call_model(request)
        if completion is None:
            return web.json_response({"error": _NO_CONTEXT}, status=400)
        if not is_stream:
            return web.json_response(completion)
        return web.Response(text=f"data: {as_chunk(completion)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def as_chunk(completion: dict[str, Any]) -> str:
    """Return a whole completion as the one chunk of a stream."""
    for choice in completion["choices"]:
        choice["delta"] = choice.pop("message")
        for index, call in enumerate(choice["delta"].get("tool_calls", ())):
            call["index"] = index
    return json.dumps(completion | {"object": "chat.completion.chunk"})


def package_of(name: str) -> str:
    """Return the Python package of a path, or of a name such as "owner/reverse-text@1.0"."""
    return Path(name.partition("@")[0]).stem.replace("-", "_")


def code_digest(name: str) -> str:
    """Hash the environment's own files and the version of verifiers."""
    digest = hashlib.sha256(importlib.metadata.version("verifiers").encode())
    file = getattr(sys.modules.get(package_of(name)), "__file__", None)
    if file:
        paths = sorted(Path(file).parent.rglob("*.py")) if Path(file).stem == "__init__" else [Path(file)]
        for path in paths:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def load(settings: dict[str, Any]) -> ClassicEnvironment | TasksetEnvironment:
    """Import the environment, and wrap it as the kind that it is."""
    if importlib.util.find_spec("verifiers") is None:
        raise ValueError(f"{sys.executable} has no `verifiers`. Install it there, or set `python` to one that has it.")
    name = settings["env"]
    if Path(name).is_absolute():
        if not Path(name).exists():
            raise ValueError("There is no such file or folder.")
        folder = str(Path(name).parent)
        sys.path.insert(0, folder)
        # Its tool servers are processes of their own.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        name = Path(name).stem
    package = package_of(name)
    if importlib.util.find_spec(package) is None or not hasattr(importlib.import_module(package), "load_environment"):
        return TasksetEnvironment(name, settings)
    if not hasattr(importlib.import_module("verifiers"), "load_environment"):
        raise ValueError("It has a `load_environment`, which verifiers 0.4 no longer runs. Install 'verifiers<0.4'.")
    return ClassicEnvironment(package, settings)


async def exit_if_blocked() -> None:
    """End this process if its event loop stands still.

    One endless call would hold up every later episode, and Longrein starts another process.
    """
    while True:
        faulthandler.dump_traceback_later(_BLOCKED_SECONDS, exit=True)
        await asyncio.sleep(1)


async def serve(
    environment: ClassicEnvironment | TasksetEnvironment, socket_path: str, ready: Callable[[], None]
) -> None:
    """Serve rollouts and their model calls until standard input closes."""
    from aiohttp import web

    server = RolloutServer(environment)
    application = web.Application(client_max_size=_LONGEST_LINE)
    application.router.add_post("/v1/chat/completions", server.complete)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    async with environment.serving(f"http://127.0.0.1:{runner.addresses[0][1]}/v1"):
        await asyncio.start_unix_server(server.run_episode, socket_path, limit=_LONGEST_LINE, backlog=4096)
        ready()
        watchdog = asyncio.create_task(exit_if_blocked())
        lifeline = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lifeline), sys.stdin)
        await lifeline.read()
        watchdog.cancel()
        shutil.rmtree(Path(socket_path).parent, ignore_errors=True)  # Longrein cannot, if it was killed.


def main(socket_path: str) -> None:
    """Load the environment that standard input names, report its tasks, and serve."""
    to_longrein = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the environment prints must not reach the report.

    def report(**fields: Any) -> None:
        print(json.dumps(fields, default=str), file=to_longrein, flush=True)

    try:
        settings = json.loads(sys.stdin.readline())
        environment = load(settings)
        code = code_digest(settings["env"])
        asyncio.run(serve(environment, socket_path, lambda: report(rows=environment.rows, code=code)))
    except Exception as error:  # noqa: BLE001  # Loading runs someone's code, which can raise anything.
        traceback.print_exc()
        report(error=str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
