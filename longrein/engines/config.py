"""The engines that Longrein can start, and the `[engine]` table."""

import os
import shutil
import sys
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Literal, Self

import yaml
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from longrein.config.base import CommandLine, MayHoldKeys, ScoreNeutral, Timeout
from longrein.config.plugins import Plugin
from longrein.runtime.extras import require_torch
from longrein.runtime.files import atomically, read_text
from longrein.types.errors import LongreinError

KEY_VARIABLE = "LONGREIN_ENGINE_KEY"


class Engine(Plugin):
    """A server that speaks SGLang's HTTP API, or vLLM's."""

    api: ClassVar[Literal["sglang", "vllm"]] = "sglang"
    entry_points: ClassVar[str] = "longrein.engines"
    default_kind: ClassVar[str] = "builtin"

    url: str | list[str] | None = Field(None, min_length=1)
    """Each running `longrein engine` to use, in place of starting any."""
    replicas: PositiveInt = 1
    kv: Literal["discard", "keep"] = "discard"
    """What becomes of open episodes' caches at an update. Keeping them saves a prefill, and costs exact logprobs."""
    colocate: bool = False
    """Whether the trainer uses the same GPUs, and the two take turns."""
    weights_url: str | None = None
    """An fsspec URL through which weights go to the engines, in place of HTTP."""
    port: int = Field(0, ge=0, le=65535)
    """Where the engine itself listens. 0 picks a free port."""
    env: MayHoldKeys[dict[str, str]] = {}
    """Added to its environment, such as CUDA_VISIBLE_DEVICES."""
    start_timeout: Timeout[PositiveInt] = 1800
    """Seconds that it may take to load."""
    silence_timeout: ScoreNeutral[Timeout[PositiveFloat]] = 300
    """Seconds that its server may then leave any request unanswered, before it is started again."""

    @model_validator(mode="after")
    def _attach_or_start(self) -> Self:
        chosen = self.model_dump(exclude_defaults=True, exclude={"kind", "url", "kv", "weights_url", "start_timeout"})
        if self.url and chosen:
            raise ValueError(f"{min(chosen)} has no effect with url: set it where `longrein engine` starts")
        if self.port and self.replicas > 1:
            raise ValueError("several replicas cannot share one port")
        listed, each = self.env.get("CUDA_VISIBLE_DEVICES"), self.shape[1]
        if listed and len(listed.split(",")) != self.replicas * each:
            raise ValueError(
                f"env.CUDA_VISIBLE_DEVICES must list {self.replicas * each} GPUs: the parallel sizes come to {each} "
                "for each replica"
            )
        return self

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []

    @property
    def shape(self) -> tuple[int, int]:
        """The nodes of one replica, and its GPUs on each."""
        return 1, 1

    def replica(self, number: int) -> Self:
        """With its share of the GPUs that `env` lists."""
        if (
            (listed := self.env.get("CUDA_VISIBLE_DEVICES")) is None
            and self.replicas > 1
            and shutil.which("nvidia-smi")
        ):
            raise LongreinError(
                "The replicas would all take the first GPU. List theirs in engine.env.CUDA_VISIBLE_DEVICES."
            )
        if not listed:
            return self
        size = len(gpus := listed.split(",")) // self.replicas
        own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[number * size :][:size])}
        return self.model_copy(update={"env": self.env | own})

    def on_node(self, number: int, meeting: str) -> Self:
        """One node's part of a replica on several, which find each other at `meeting`, a host and port."""
        return self

    def check(self) -> None:
        """Raises `LongreinError` if it could not start on this machine."""

    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        """The same engine, such that it can load LoRA adapters."""
        return self

    def for_replay(self) -> Self:
        """The same engine, such that it tells which experts it chose."""
        if self.url is None:
            raise LongreinError(
                'trainer.experts.replay needs engine.kind = "sglang", which tells the experts it chose.'
            )
        return self

    def with_key(self, host: str, key: str, folder: Path) -> Self:
        """The same engine, for one that takes its key from a file. `folder` lasts as long as the engine."""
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


class _StockEngine(Engine):
    """Someone else's, from an environment of its own."""

    program: str
    args: CommandLine[list[str]] = []
    """More flags for its `serve` command."""
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    expert_parallel: PositiveInt = 1
    """Within `tensor_parallel`."""
    data_parallel: PositiveInt = 1
    nodes: PositiveInt = 1
    """Machines of the cluster that one replica spans."""

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.tensor_parallel % self.expert_parallel:
            raise ValueError("expert_parallel must divide tensor_parallel")
        if self.tensor_parallel * self.pipeline_parallel * self.data_parallel % self.nodes:
            raise ValueError("nodes must divide the product of tensor_parallel, pipeline_parallel and data_parallel")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        return self.nodes, self.tensor_parallel * self.pipeline_parallel * self.data_parallel // self.nodes

    def check(self) -> None:
        if self.url is None and shutil.which(Path(self.program).expanduser()) is None:
            raise LongreinError(
                f"The command {self.program!r} was not found. Install {self.api} in an environment of its own, "
                f"and put its `{self.api}` on PATH or name it in engine.program."
            )

    def _with(self, *flags: object) -> Self:
        return self.model_copy(update={"args": [*map(str, flags), *self.args]})


class SGLangEngine(_StockEngine):
    program: str = "sglang"

    @model_validator(mode="after")
    def _copies_share_a_node(self) -> Self:
        if self.data_parallel > 1 and self.nodes > 1:
            raise ValueError("SGLang takes no data_parallel on several nodes: use replicas, or --attn-dp-size in args")
        return self

    def on_node(self, number: int, meeting: str) -> Self:
        return self._with("--nnodes", self.nodes, "--node-rank", number, "--dist-init-addr", meeting)

    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        return self._with("--enable-lora", "--max-lora-rank", rank, "--lora-target-modules", *(modules or ["all"]))

    def for_replay(self) -> Self:
        return self._with("--enable-return-routed-experts")

    def with_key(self, host: str, key: str, folder: Path) -> Self:
        """No variable gives SGLang its key for sampling, and a flag shows in the list of processes."""
        if host in ("127.0.0.1", "::1", "localhost"):
            return self
        args = list(self.args)
        settings: dict[str, object] = {}
        if "--config" in args[:-1]:  # It takes only one such file, so the user's is merged into ours.
            at = args.index("--config")
            settings = yaml.safe_load(read_text(Path(args[at + 1]), "SGLang config")) or {}
            del args[at : at + 2]
        with atomically(path := folder / "sglang.yaml", private=True) as draft:
            draft.write_text(yaml.safe_dump({**settings, "api-key": key}))
        return self.model_copy(update={"args": ["--config", str(path), *args]})

    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        program = str(Path(self.program).expanduser())
        command = [program, "serve", "--model-path", str(model), "--host", host, "--port", str(port)]
        command += ["--random-seed", str(seed), "--incremental-streaming-output"]
        sizes = self.tensor_parallel, self.pipeline_parallel, self.expert_parallel, self.data_parallel
        for name, size in zip(("tp", "pp", "ep", "dp"), sizes, strict=True):
            command += [f"--{name}-size", str(size)] if size > 1 else []
        if self.colocate:
            command += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        if "--lora-backend torch_native" in " ".join(self.args).replace("=", " "):
            # That backend gives every prompt of a batch the first one's adapter in the output layer.
            command += ["--prefill-max-requests", "1"]
        return [*command, *self.args], {"SGLANG_ADMIN_API_KEY": key}


class VllmEngine(_StockEngine):
    api: ClassVar[Literal["sglang", "vllm"]] = "vllm"
    program: str = "vllm"

    @model_validator(mode="after")
    def _experts_span_all(self) -> Self:
        if self.expert_parallel not in (1, self.tensor_parallel):
            raise ValueError("vLLM spreads experts over all of tensor_parallel or none, so give the same size or 1")
        return self

    def on_node(self, number: int, meeting: str) -> Self:
        host, _, port = meeting.rpartition(":")
        flags = ["--nnodes", self.nodes, "--node-rank", number, "--master-addr", host, "--master-port", port]
        return self._with(*flags, *(["--headless"] if number else []))

    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        size = next((size for size in (1, 8, 16, 32, 64, 128, 256, 320, 512) if size >= rank), rank)
        # A reply may outlast its adapter's files, so vLLM must not have to read them again.
        return self._with("--enable-lora", "--max-lora-rank", size, "--max-loras", 3, "--max-cpu-loras", 16)

    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        command = [str(Path(self.program).expanduser()), "serve", str(model), "--host", host, "--port", str(port)]
        command += ["--seed", str(seed), "--logprobs-mode", "processed_logprobs", "--enable-prompt-tokens-details"]
        sizes = self.tensor_parallel, self.pipeline_parallel, self.data_parallel
        for name, size in zip(("tensor", "pipeline", "data"), sizes, strict=True):
            command += [f"--{name}-parallel-size", str(size)] if size > 1 else []
        command += ["--enable-expert-parallel"] if self.expert_parallel > 1 else []
        command += ["--enable-sleep-mode"] if self.colocate else []
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
        if "--enable-lora" in self.args:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if key:
            command += ["--middleware", "longrein_key.RequireKey"]
            path = [
                str(Path(__file__).with_name("vllm_path")),
                self.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")),
            ]
            env |= {"VLLM_API_KEY": key, "PYTHONPATH": os.pathsep.join(filter(None, path))}
        return [*command, *self.args], env


class HostedEngine(Engine):
    """For `longrein eval` alone: `model` is a litellm name, and someone else runs it."""

    context_window: PositiveInt = 128_000
    """What harnesses are told."""

    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        raise LongreinError('An engine of kind "litellm" gives no tokens, so it can only be used by `longrein eval`.')
