"""`longrein.serve`."""

import asyncio
import atexit
import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from longrein.api.background import Background
from longrein.gateway.episode_handle import Episode
from longrein.orchestrator.commands import serve as serving
from longrein.runtime.run_folder import RunFolder
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.types.errors import LongreinError

_Path = str | os.PathLike[str]


class Server:
    """A gateway that runs until `stop`, the end of a `with` block, or the end of the program."""

    def __init__(self, options: serving.ServeOptions) -> None:
        ready = Future[str]()
        self._work = Background(serving.serve(options, ready.set_result))
        self._work.wait(ready)
        if not ready.done():
            self._work.result()
        self.url = ready.result()
        """The gateway's address."""
        self.base_url = f"{self.url}/v1"
        """The address for an OpenAI client."""
        self.run_dir = options.run_dir
        """The folder in which its episodes are kept."""
        atexit.register(self._work.cancel)

    def episode(self, **settings: Any) -> Episode:
        """Make an episode on this gateway. `settings` are those of `POST /episodes`, such as `task` and `group`."""
        if self._work.ended.done():
            self.stop()
            raise LongreinError("This server has been stopped. `longrein.serve` starts another.")
        return Episode(self.url, admin_key=RunFolder(self.run_dir).admin_key(), **settings)

    def stop(self) -> None:
        """Stop the gateway and its engine. If an error has ended them already, raise it."""
        self._work.cancel()
        atexit.unregister(self._work.cancel)
        with suppress(asyncio.CancelledError):
            self._work.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(
    model: _Path,
    *,
    run_dir: _Path | None = None,
    sglang: str | Sequence[str] = (),
    vllm: str | Sequence[str] = (),
    chat_template: _Path | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    history: HistoryMode = "sent",
    host: str = "127.0.0.1",
    port: int = 0,
    otlp: str | None = None,
) -> Server:
    """Start a gateway as `longrein serve` does, on a free port, and return once the model answers."""
    if history not in ("sent", "sampled"):
        raise LongreinError(f'history must be "sent" or "sampled", not {history!r}.')
    folder = Path(run_dir or serving.default_run_dir(os.fspath(model))).expanduser().resolve()
    template = Path(chat_template) if chat_template else None
    return Server(
        serving.ServeOptions(
            model=os.fspath(model),
            run_dir=folder,
            host=host,
            port=port,
            sglang=_as_list(sglang),
            vllm=_as_list(vllm),
            chat_template=template,
            history=history,
            otlp=otlp,
            chat_template_kwargs=chat_template_kwargs,
        )
    )


def _as_list(urls: str | Sequence[str]) -> list[str]:
    return [urls] if isinstance(urls, str) else list(urls)
