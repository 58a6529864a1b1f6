"""Starting the parts that the commands share. Each is owned by the caller's exit stack."""

import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from msgspec.structs import replace

from longrein.core.errors import LongreinError
from longrein.core.models import ModelFiles
from longrein.core.run_folder import RunFolder
from longrein.core.serving import listen, serving, url_of
from longrein.engines.client import EngineClient, engine_session
from longrein.engines.host import hosting
from longrein.engines.kinds import KEY_VARIABLE, Engine
from longrein.engines.remote import RemoteHost
from longrein.gateway.app import create_app
from longrein.gateway.calls import Gateway
from longrein.gateway.episodes import Episodes
from longrein.gateway.metrics import GatewayMetrics
from longrein.sandboxes.base import GATEWAY_SOCKET
from longrein.tokenizer_alignment.chat_model import ChatModel, read_tokenizer
from longrein.trainer.config import BackendConfig, TrainerConfig
from longrein.trajectories.shard import Shard
from longrein.weights.dequantise import unquantised


def trainable(name: str, config: BackendConfig) -> ModelFiles:
    """The model in bf16. A layout that cannot split it is refused before its weights are fetched."""
    config.check_layout(ModelFiles.find(name, weights=False).text_config)
    return unquantised(ModelFiles.find(name, weights=True))


def teacher_of(config: TrainerConfig, student: ModelFiles) -> str | None:
    if config.teacher is None:
        return None
    check_vocabulary(ModelFiles.find(config.teacher.model, weights=False), student, "the student")
    return str(trainable(config.teacher.model, config).folder)


def check_vocabulary(model: ModelFiles, other: ModelFiles, name: str) -> None:
    """That the model can score the other's token ids."""
    ours, theirs = (read_tokenizer(each).get_vocab().items() for each in (model, other))
    if differing := theirs - ours:
        raise LongreinError(
            f"{model.folder} has another vocabulary than {name}: {min(differing)[0]!r} is not the same token. Use a "
            "model of the same family."
        )


async def start_engine(
    stack: AsyncExitStack, config: Engine, files: ModelFiles, run: RunFolder, seed: int, env: dict[str, str]
) -> RemoteHost:
    """Does not wait for the engine to load."""
    session = await stack.enter_async_context(engine_session())
    if config.url is not None:
        host = RemoteHost(session, config.url, os.environ.get(KEY_VARIABLE, ""))
        await host.status()
        return host
    listener = stack.enter_context(listen("127.0.0.1", 0))
    key = os.environ.get(KEY_VARIABLE) or secrets.token_urlsafe(24)
    scratch, log = run.scratch / "engine", run.logs / "engine.log"
    await stack.enter_async_context(
        hosting(config, files, listener, key=key, scratch=scratch, log=log, seed=seed, env=env)
    )
    return RemoteHost(session, url_of(listener), key)


async def start_gateway(
    stack: AsyncExitStack,
    run: RunFolder,
    model: ChatModel,
    engines: Sequence[EngineClient],
    listener: socket.socket,
    *,
    any_key: bool = False,
    hosted: tuple[str, int] | None = None,
) -> Gateway:
    """`hosted` is a litellm model and its context window, in place of engines."""
    record, infos = run.record(), [await engine.info() for engine in engines]
    dtypes = {*record.engine_dtypes, *(info.dtype for info in infos)}
    run.write_record(replace(record, engine_dtypes=tuple(sorted(dtypes))))
    episodes = Episodes(stack.enter_context(Shard(run.trajectories / "gateway-0.sqlite")), model, record.history)
    context_length = hosted[1] if hosted else min(info.context_length for info in infos)
    name = Path(record.model).name if Path(record.model).is_absolute() else record.model
    gateway = Gateway(
        name,
        url_of(listener),
        model,
        engines,
        context_length,
        episodes,
        GatewayMetrics(),
        hosted[0] if hosted else None,
    )
    app = create_app(gateway, admin_key=run.admin_key(), any_key=any_key)
    await stack.enter_async_context(serving(app, listener))
    run.announce(url_of(listener))
    return gateway


async def offer_to_sandboxes(stack: AsyncExitStack, gateway: Gateway) -> Path:
    """Serves the model routes alone on a Unix socket, and gives the folder for a sandbox to mount."""
    # Any user inside a sandbox may connect. The private parent keeps the host's other users out.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="longrein-")), "gateway")
    folder.mkdir()
    folder.chmod(0o755)
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(folder / GATEWAY_SOCKET))
    listener.listen(4096)
    (folder / GATEWAY_SOCKET).chmod(0o666)
    await stack.enter_async_context(serving(create_app(gateway, admin_key=None), listener))
    return folder
