"""The engines that Longrein can start, and the `[engine]` table."""

import shutil
import sys
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from longrein.core.errors import LongreinError, require_torch
from longrein.core.plugins import Plugin

KEY_VARIABLE = "LONGREIN_ENGINE_KEY"


class Engine(Plugin):
    """A server that speaks SGLang's HTTP API."""

    entry_points: ClassVar[str] = "longrein.engines"
    default_kind: ClassVar[str] = "builtin"

    url: str | None = None
    """A running `longrein engine` to use, in place of starting one."""
    port: int = Field(0, ge=0, le=65535)
    """Where the engine itself listens. 0 picks a free port."""
    env: dict[str, str] = {}
    """Added to its environment, such as CUDA_VISIBLE_DEVICES."""
    start_timeout: PositiveInt = 1800
    """Seconds that it may take to load."""

    @model_validator(mode="after")
    def _attach_or_start(self) -> Self:
        chosen = self.model_dump(exclude_defaults=True, exclude={"kind", "url"})
        if self.url and chosen:
            raise ValueError(f"{min(chosen)} has no effect with url: set it where `longrein engine` starts")
        return self

    def check(self) -> None:
        """Raises `LongreinError` if it could not start on this machine."""

    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        """The same engine, such that it can load LoRA adapters."""
        return self

    @abstractmethod
    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        """The command that starts it, and what that needs in its environment."""


class BuiltinEngine(Engine):
    """Runs on transformers, on a GPU if there is one. For small models and for trying things out."""

    cache_tokens: PositiveInt = 16384
    """Tokens of KV cache. It also bounds the context."""

    def check(self) -> None:
        if self.url is None:
            require_torch("The built-in engine")

    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        arguments = [model, host, port, seed, self.cache_tokens]
        return [sys.executable, "-m", "longrein.engines.builtin", *map(str, arguments)], {KEY_VARIABLE: key}


class SGLangEngine(Engine):
    """Stock SGLang, from its own environment."""

    program: str = "sglang"
    """The `sglang` command of that environment."""
    args: list[str] = []
    """More flags for `sglang serve`, such as ["--tp-size", "2"]."""

    def check(self) -> None:
        if self.url is None and shutil.which(Path(self.program).expanduser()) is None:
            raise LongreinError(
                f"The command {self.program!r} was not found. Install SGLang in an environment of its own, "
                "and put its `sglang` on PATH or name it in engine.program."
            )

    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        flags = ["--enable-lora", "--max-lora-rank", str(rank), "--lora-target-modules", *(modules or ["all"])]
        return self.model_copy(update={"args": [*flags, *self.args]})

    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        program = str(Path(self.program).expanduser())
        command = [program, "serve", "--model-path", str(model), "--host", host, "--port", str(port)]
        command += ["--random-seed", str(seed), "--incremental-streaming-output"]
        if host not in ("127.0.0.1", "::1", "localhost"):
            command += ["--api-key", key]  # Only where it is needed: SGLang takes this one as a flag alone.
        return [*command, *self.args], {"SGLANG_ADMIN_API_KEY": key}


class HostedEngine(Engine):
    """For `longrein eval` alone: `model` is a litellm name, and someone else runs it."""

    context_window: PositiveInt = 128_000
    """What harnesses are told."""

    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        raise LongreinError('An engine of kind "litellm" gives no tokens, so it can only be used by `longrein eval`.')
