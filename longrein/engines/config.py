"""The `[engine]` table, and the engines that Longrein can start."""

import json
import os
import shutil
import sys
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import yaml
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import override

from longrein.config.base import CommandLine, MayHoldKeys, ScoreNeutral, Timeout
from longrein.config.plugins import Plugin
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import format_of
from longrein.runtime.accelerator import (
    Precision,
    installed_accelerator,
    listed_devices,
    visibility_variable,
    with_devices,
)
from longrein.runtime.extras import is_installed, require_torch
from longrein.runtime.files import atomically, read_text
from longrein.types.errors import LongreinError

KEY_VARIABLE = "LONGREIN_ENGINE_KEY"
SGLANG_PATCH_LOADER = "longrein_patch.load"
PatchRoute = Literal["builtin", "sglang", "vllm"]
_KEYS_THAT_GO_WITH_URL = {"kind", "url", "kv", "weights_url", "start_timeout"}
_VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM allows for --max-lora-rank."""


class ReplicaShape(NamedTuple):
    """The hardware that one replica of an engine takes."""

    nodes: int
    gpus_per_node: int


class Engine(Plugin):
    """An inference server that speaks SGLang's HTTP API, or vLLM's.

    Longrein starts `replicas` copies of it, restarts any that fails, and keeps them all at the trainer's weights. With
    `url`, it starts none, and uses those that `longrein engine` runs. To add a kind, subclass this and write `launch`.
    Set `api` if the server speaks vLLM's API, and write `check` and `for_adapters` if it needs them.

    The members whose docstrings begin with "Internal" serve Longrein's own launchers, and may change in any release.
    """

    api: ClassVar[Literal["sglang", "vllm"]] = "sglang"
    """Whose HTTP API the server speaks."""
    obeys_draft_tokens: ClassVar[bool] = False
    """Whether `launch` turns on speculative decoding when `draft_tokens` is set. Otherwise that key is refused."""
    entry_points: ClassVar[str] = "longrein.engines"
    default_kind: ClassVar[str] = "builtin"

    url: str | list[str] | None = Field(None, min_length=1)
    """The URL of a running `longrein engine`, or a list of them, to use in place of starting any engine."""
    replicas: PositiveInt = 1
    """How many copies of the engine to start. Episodes are spread over them."""
    kv: Literal["discard", "keep"] = "discard"
    """What becomes of the KV caches of open episodes at a weight update.

    With "discard", they are computed again with the new weights, so logprobs are exact. With "keep", that prefill is
    saved, but later tokens attend to keys and values from older weights.
    """
    update: ScoreNeutral[Literal["patch", "reload"]] = "patch"
    """How an engine takes a new version of whole weights.

    With "patch", only the elements that changed are written into it, and its sidecar keeps a copy of the weights in
    the host's memory. An engine that cannot be patched says why in the log, and reloads. With "reload", the copy is on
    disk, and the engine reads all of it at every update.
    """
    draft_tokens: ScoreNeutral[NonNegativeInt] = Field(0, le=16)
    """How many tokens the model's draft head guesses ahead, for speculative decoding. With 0, it is not used.

    Replies keep their distribution. A run that trains all the weights must also set `trainer.draft_head`.
    """
    colocate: bool = False
    """Whether the engines share the trainer's GPUs, and sleep while it takes a step.

    Unless there are `dedicated_replicas`, nothing samples during a step, so it needs `rollout.max_staleness = 0`.
    """
    dedicated_replicas: NonNegativeInt = 0
    """With `colocate`, how many of the `replicas` have GPUs of their own, and go on sampling during a step.

    They are the first replicas, so on one machine they take the first of the GPUs that `env` lists.
    """
    weights_url: str | None = None
    """An fsspec URL, such as "s3://bucket/transit", from which engines fetch weights. By default they come by HTTP."""
    port: int = Field(0, ge=0, le=65535)
    """The port on which the engine itself listens. 0 picks a free one."""
    env: MayHoldKeys[dict[str, str]] = {}
    """Variables to add to the engine's environment. The GPUs in CUDA_VISIBLE_DEVICES are dealt out to the replicas."""
    start_timeout: Timeout[PositiveInt] = 1800
    """Seconds that an engine may take to load its model, and that a run waits when all its engines are lost."""
    silence_timeout: ScoreNeutral[Timeout[PositiveFloat]] = 300
    """Seconds for which a loaded engine's server may answer nothing at all, before it is started again."""

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        start_settings = self.model_dump(exclude_defaults=True, exclude=_KEYS_THAT_GO_WITH_URL)
        if self.url and start_settings:
            raise ValueError(f"{min(start_settings)} has no effect with url: set it where `longrein engine` starts")
        if self.draft_tokens and not self.obeys_draft_tokens:
            raise ValueError('draft_tokens needs kind = "builtin", "sglang" or "vllm"')
        if self.dedicated_replicas and not self.colocate:
            raise ValueError("dedicated_replicas needs colocate = true. Without it, every replica has its own GPUs")
        if self.dedicated_replicas >= self.replicas:
            raise ValueError("dedicated_replicas must be fewer than replicas. Set that to the number of all engines")
        if self.port and self.replicas > 1:
            raise ValueError("several replicas cannot share one port")
        visible = listed_devices(self.env)
        per_replica = self.shape.gpus_per_node
        if visible and len(visible.split(",")) != self.replicas * per_replica:
            raise ValueError(
                f"env.{visibility_variable(self.env)} must list {self.replicas * per_replica} GPUs: the parallel sizes "
                f"come to {per_replica} for each replica"
            )
        return self

    @abstractmethod
    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        """Return the command that starts the server, and the variables to add to its environment.

        The server must load the folder `model` and listen on `host` and `port`. Unless `key` is empty, it must require
        that as a bearer token.
        """

    def check(self) -> None:
        """Raise `LongreinError` if the server could not start on this machine."""

    def check_model(self, folder: Path) -> None:
        """Internal: raise `LongreinError` if the server could not serve the model in a folder with no weights yet."""

    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        """Return a copy that can load LoRA adapters of up to this rank, on these modules or, with None, on any."""
        return self

    @property
    def patch_route(self) -> PatchRoute | None:
        """Internal: whose calls make the server apply patches, or None if it has no way to."""
        return None

    @property
    def urls(self) -> list[str]:
        """Internal: `url` as a list, which is empty if the engines are to be started."""
        if isinstance(self.url, str):
            return [self.url]
        return self.url or []

    @property
    def engine_count(self) -> int:
        """Internal: the number of engines, whether they are started or running already."""
        return len(self.urls) or self.replicas

    @property
    def colocated_replicas(self) -> range:
        """Internal: the numbers of the replicas that share the trainer's GPUs."""
        return range(self.dedicated_replicas, self.replicas) if self.colocate else range(0)

    @property
    def shape(self) -> ReplicaShape:
        """Internal: the nodes of one replica, and its GPUs on each."""
        return ReplicaShape(nodes=1, gpus_per_node=1)

    def replica(self, number: int) -> Self:
        """Internal: return the config of one local replica, with its share of the GPUs that `env` lists."""
        visible = listed_devices(self.env)
        if visible is None and self.replicas > 1 and installed_accelerator():
            raise LongreinError(
                f"The replicas would all take the first GPU. List theirs in engine.env.{visibility_variable(self.env)}."
            )
        if not visible:
            return self
        gpus = visible.split(",")
        count = len(gpus) // self.replicas
        share = ",".join(gpus[number * count : (number + 1) * count])
        return self.model_copy(update={"env": with_devices(self.env, share)})

    def on_node(self, number: int, meeting: str) -> Self:
        """Internal: return one node's part of a replica on several, which meet at the host:port `meeting`."""
        return self

    def for_replay(self) -> Self:
        """Internal: return a copy that reports the experts that it chose, which `trainer.experts.replay` needs."""
        if self.url is None:
            raise LongreinError(
                'trainer.experts.replay needs engine.kind = "sglang", which tells the experts it chose.'
            )
        return self

    def for_collective(self) -> Self:
        """Internal: return a copy that takes a trainer's broadcasts, and so needs nothing for patches."""
        return self.model_copy(update={"update": "reload"})

    def with_key(self, host: str, key: str, folder: Path) -> Self:
        """Internal: return a copy that reads its key from a file in `folder`, if the server has no other way."""
        return self


class BuiltinEngine(Engine):
    """Longrein's own engine, on transformers and on a GPU if there is one. It is for small models and first tries."""

    obeys_draft_tokens: ClassVar[bool] = True
    cache_tokens: PositiveInt = 16384
    """How many tokens the KV cache holds. No prompt with its reply can be longer.

    For a hybrid model the engine also keeps 128 recurrent states, and samples at most 32 replies at once. A state takes
    about 20 MB for Qwen3.5-0.8B.
    """
    precision: Precision | None = None
    """The precision of the arithmetic, with the same values and default as `trainer.precision`."""

    @override
    def check(self) -> None:
        if self.url is None:
            require_torch("The built-in engine")

    @override
    def check_model(self, folder: Path) -> None:
        if self.url is None and is_installed("torch"):  # A cluster's controller may lack it.
            from longrein.engines.builtin.scheduler import check_servable
            from longrein.models.tree_attention import empty_model

            check_servable(empty_model(folder))

    @override
    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        arguments = [str(model), host, str(port), str(seed), str(self.cache_tokens)]
        arguments += [self.precision or "", str(self.draft_tokens)]
        return [*self.executable(), *arguments], {KEY_VARIABLE: key}

    @property
    def patch_route(self) -> PatchRoute | None:
        """Internal: the server has a route of its own for patches."""
        return "builtin"

    def executable(self) -> list[str]:
        """Internal: return the command before its arguments. A test's may call `builtin.process.main` its own way."""
        return [sys.executable, "-m", "longrein.engines.builtin"]


class _StockEngine(Engine):
    """Someone else's engine, unmodified, which runs from an environment of its own."""

    obeys_draft_tokens: ClassVar[bool] = True
    program: str
    """The engine's command: a name on PATH, or a path into the environment that it is installed in."""
    args: CommandLine[list[str]] = []
    """More flags for the engine's `serve` command, such as ["--mem-fraction-static", "0.3"]."""
    tensor_parallel: PositiveInt = 1
    """How many GPUs split each layer of one replica."""
    pipeline_parallel: PositiveInt = 1
    """How many stages one replica's layers are divided into."""
    expert_parallel: PositiveInt = 1
    """How many of the `tensor_parallel` GPUs divide a layer's experts among them."""
    data_parallel: PositiveInt = 1
    """How many copies of the model one replica runs behind its one address.

    A replica's GPUs are the product of this, `tensor_parallel` and `pipeline_parallel`.
    """
    nodes: PositiveInt = 1
    """How many machines of the cluster one replica spans."""

    @model_validator(mode="after")
    def _check_sizes_divide(self) -> Self:
        if self.tensor_parallel % self.expert_parallel:
            raise ValueError("expert_parallel must divide tensor_parallel")
        if self._gpus % self.nodes:
            raise ValueError("nodes must divide the product of tensor_parallel, pipeline_parallel and data_parallel")
        return self

    @property
    def shape(self) -> ReplicaShape:
        return ReplicaShape(nodes=self.nodes, gpus_per_node=self._gpus // self.nodes)

    def check(self) -> None:
        if self.url is None and shutil.which(self._program_path) is None:
            raise LongreinError(
                f"The command {self.program!r} was not found. Install {self.api} in an environment of its own, "
                f"and put its `{self.api}` on PATH or name it in engine.program."
            )

    @property
    def search_path(self) -> str:
        """Internal: the engine's PATH. Its own environment comes first, since it compiles kernels with that `ninja`."""
        inherited = self.env.get("PATH", os.environ.get("PATH", os.defpath))
        program = shutil.which(self._program_path, path=inherited)
        if program is None:
            return inherited
        return f"{Path(program).resolve().parent}{os.pathsep}{inherited}"

    @property
    def patch_route(self) -> PatchRoute | None:
        """Internal: the server is patched through its own API."""
        return self.api

    @property
    def _gpus(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def _program_path(self) -> str:
        return str(Path(self.program).expanduser())

    def _python_path(self, folder_name: str) -> str:
        """Return the engine's PYTHONPATH, with one of the folders beside this file first."""
        folder = str(Path(__file__).with_name(folder_name))
        inherited = self.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        if not inherited:
            return folder
        return folder + os.pathsep + inherited

    def _keeping_fp8_scales(self, model: Path, variable: str) -> dict[str, str]:
        """Turn off the switch under which an engine may quantize FP8 weights again, with powers of two as scales."""
        if variable in self.env or format_of(ModelFiles(model)) != "fp8":
            return {}
        return {variable: "0"}

    def _with_flags(self, *flags: object) -> Self:
        """Return a copy with more flags. They come before the user's own, which therefore win."""
        return self.model_copy(update={"args": [*map(str, flags), *self.args]})


class SGLangEngine(_StockEngine):
    """Stock SGLang, which Longrein starts from SGLang's own environment."""

    program: str = "sglang"
    """SGLang's command: a name on PATH, or a path such as "~/sglang-env/bin/sglang"."""

    @model_validator(mode="after")
    def _check_data_parallel_on_one_node(self) -> Self:
        if self.data_parallel > 1 and self.nodes > 1:
            raise ValueError("SGLang takes no data_parallel on several nodes: use replicas, or --attn-dp-size in args")
        return self

    @override
    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        command = [self._program_path, "serve", "--model-path", str(model), "--host", host, "--port", str(port)]
        command += ["--random-seed", str(seed), "--incremental-streaming-output"]
        command += _size_flags(
            {
                "--tp-size": self.tensor_parallel,
                "--pp-size": self.pipeline_parallel,
                "--ep-size": self.expert_parallel,
                "--dp-size": self.data_parallel,
            }
        )
        if self.colocate:
            command += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        if self.draft_tokens:
            command += ["--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"]
            command += ["--speculative-num-steps", str(self.draft_tokens)]
            command += ["--speculative-num-draft-tokens", str(self.draft_tokens + 1)]  # It counts the last real token.
        if "--lora-backend torch_native" in " ".join(self.args).replace("=", " "):
            # That backend gives every prompt of a batch the first one's adapter in the output layer.
            command += ["--prefill-max-requests", "1"]
        env = {"SGLANG_ADMIN_API_KEY": key, "PATH": self.search_path}
        env |= self._keeping_fp8_scales(model, "SGLANG_ENABLE_JIT_DEEPGEMM")
        if self.update == "patch":
            command.append(f"--custom-weight-loader={SGLANG_PATCH_LOADER}")
            env["PYTHONPATH"] = self._python_path("sglang_path")
        return [*command, *self.args], env

    @override
    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        targets = modules or ["all"]
        return self._with_flags("--enable-lora", "--max-lora-rank", rank, "--lora-target-modules", *targets)

    @override
    def on_node(self, number: int, meeting: str) -> Self:
        return self._with_flags("--nnodes", self.nodes, "--node-rank", number, "--dist-init-addr", meeting)

    @override
    def for_replay(self) -> Self:
        return self._with_flags("--enable-return-routed-experts")

    @override
    def with_key(self, host: str, key: str, folder: Path) -> Self:
        # No variable gives SGLang its key for sampling, and a flag would show in the list of processes.
        if host in ("127.0.0.1", "::1", "localhost"):
            return self
        args = list(self.args)
        settings: dict[str, object] = {}
        if "--config" in args[:-1]:  # It takes only one such file, so the user's is merged into ours.
            index = args.index("--config")
            settings = yaml.safe_load(read_text(Path(args[index + 1]), "SGLang config")) or {}
            del args[index : index + 2]
        path = folder / "sglang.yaml"
        with atomically(path, private=True) as draft:
            draft.write_text(yaml.safe_dump({**settings, "api-key": key}))
        return self.model_copy(update={"args": ["--config", str(path), *args]})


class VllmEngine(_StockEngine):
    """Stock vLLM, which Longrein starts from vLLM's own environment."""

    api: ClassVar[Literal["sglang", "vllm"]] = "vllm"
    program: str = "vllm"
    """vLLM's command: a name on PATH, or a path such as "~/vllm-env/bin/vllm"."""

    @model_validator(mode="after")
    def _check_experts_span_all(self) -> Self:
        if self.expert_parallel not in (1, self.tensor_parallel):
            raise ValueError("vLLM spreads experts over all of tensor_parallel or none, so give the same size or 1")
        return self

    @override
    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        command = [self._program_path, "serve", str(model), "--host", host, "--port", str(port)]
        command += ["--seed", str(seed), "--logprobs-mode", "processed_logprobs", "--enable-prompt-tokens-details"]
        command += _size_flags(
            {
                "--tensor-parallel-size": self.tensor_parallel,
                "--pipeline-parallel-size": self.pipeline_parallel,
                "--data-parallel-size": self.data_parallel,
            }
        )
        if self.expert_parallel > 1:
            command.append("--enable-expert-parallel")
        if self.colocate:
            command.append("--enable-sleep-mode")
        if self.draft_tokens:
            speculation = {"method": "mtp", "num_speculative_tokens": self.draft_tokens}
            command += ["--speculative-config", json.dumps(speculation), "--per-request-spec-decode-metrics", "summary"]
            command += ["--worker-extension-cls", "longrein_drafts.DraftExtension"]
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "PATH": self.search_path}
        env |= self._keeping_fp8_scales(model, "VLLM_USE_DEEP_GEMM_E8M0")
        if "--enable-lora" in self.args:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        elif self.update == "patch" and self.nodes == 1:
            command += ["--weight-transfer-config", '{"backend": "sparse_disk"}']
        if key:
            command += ["--middleware", "longrein_key.RequireKey"]
            env["VLLM_API_KEY"] = key
        env["PYTHONPATH"] = self._python_path("vllm_path")
        return [*command, *self.args], env

    @override
    def for_adapters(self, rank: int, modules: list[str] | None) -> Self:
        max_rank = min((allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank), default=rank)
        # A reply may outlast its adapter's files, so vLLM must not have to read them again.
        return self._with_flags("--enable-lora", "--max-lora-rank", max_rank, "--max-loras", 3, "--max-cpu-loras", 16)

    @override
    def for_collective(self) -> Self:
        return super().for_collective()._with_flags("--worker-extension-cls", "longrein_collective.WorkerExtension")

    @override
    def on_node(self, number: int, meeting: str) -> Self:
        host, _, port = meeting.rpartition(":")
        flags = ["--nnodes", self.nodes, "--node-rank", number, "--master-addr", host, "--master-port", port]
        if number > 0:
            flags.append("--headless")
        return self._with_flags(*flags)

    @property
    def patch_route(self) -> PatchRoute | None:
        """Internal: vLLM numbers its patches, and the sidecars of several nodes have no count in common."""
        return "vllm" if self.nodes == 1 else None


class HostedEngine(Engine):
    """A model that someone else runs, called through litellm. `model` is its litellm name. It cannot be trained."""

    context_window: PositiveInt = 128_000
    """The model's context length in tokens, which harnesses are told."""

    @override
    def launch(self, model: Path, host: str, port: int, key: str, seed: int) -> tuple[list[str], dict[str, str]]:
        raise LongreinError('An engine of kind "litellm" gives no tokens, so it can only be used by `longrein eval`.')


def _size_flags(sizes: dict[str, int]) -> list[str]:
    """Spell the flags whose sizes are not the default of 1."""
    flags = []
    for flag, size in sizes.items():
        if size > 1:
            flags += [flag, str(size)]
    return flags
