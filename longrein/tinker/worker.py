"""One rank of the Tinker server's trainer: the base model, and each client's adapter on it."""

import functools
import json
import math
import traceback
from pathlib import Path
from typing import Any, assert_never

import safetensors.torch
from torch import Tensor

from longrein.tinker.checkpoints import AdapterSpec
from longrein.tinker.losses import batch_of, run_loss
from longrein.tinker.protocol import (
    AdamStep,
    ComputeLoss,
    CreateAdapter,
    ExportAdapter,
    Float32Array,
    SaveAdapter,
    ScoreTokens,
    TinkerRankRequest,
    UnloadAdapter,
)
from longrein.trainer.backends.parallel_dims import ParallelDims, join
from longrein.trainer.backends.shared_base import AdapterPolicy, SharedBase
from longrein.trainer.config import BackendConfig, Lora
from longrein.trainer.rank_server import serve_rank
from longrein.trainer.rpc import StartRequest
from longrein.types.errors import Fault, LongreinError, RequestError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.export import EXPORT
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE
from longrein.weights.local_checkpoint import LocalCheckpoint, write_snapshot
from longrein.weights.store import WeightStore


class TinkerWorker:
    """The `RankWorker` of the Tinker server. It serves many clients, so one's failure does not end it."""

    def __init__(self, start: StartRequest[Path]) -> None:
        self.warnings: list[str] = []
        self._rank = start.rank
        self._config = BackendConfig.model_validate_json(start.config)
        device = join(start.rendezvous, start.rank, self._config.ranks, start.gpu)
        self._base = SharedBase(start.job, self._config, ParallelDims(self._config, device))
        self._adapters: dict[str, AdapterPolicy] = {}

    def handle(self, request: TinkerRankRequest) -> object:
        """Answer one request. Its class says what the result is."""
        try:
            return self._dispatch(request)
        except RequestError:
            raise
        except LongreinError as error:
            raise Fault(str(error)) from error
        except Exception as error:  # Such as too little memory for one client's batch.
            if self._config.ranks > 1:  # The other ranks may be waiting in a collective.
                raise
            traceback.print_exc()
            raise Fault(f"The trainer failed: {type(error).__name__}: {error}") from error

    def _dispatch(self, request: TinkerRankRequest) -> object:
        match request:
            case CreateAdapter():
                self._create(request)
            case UnloadAdapter():
                self._adapters.pop(request.model_id, None)
            case ComputeLoss():
                return run_loss(self._adapter(request.model_id), request)
            case AdamStep():
                return self._step(request)
            case SaveAdapter():
                self._adapter(request.model_id).save(request.folder).result()
            case ExportAdapter():
                self._export(request)
            case ScoreTokens():
                return self._score(request)
            case _:
                assert_never(request)
        return None

    def _adapter(self, model_id: str) -> AdapterPolicy:
        if model_id not in self._adapters:
            raise RequestError(f"The model {model_id} has been unloaded.")
        return self._adapters[model_id]

    def _create(self, request: CreateAdapter) -> None:
        lora = Lora(rank=request.spec.rank, modules=self._modules_to_adapt(request.spec))
        adapter = AdapterPolicy(self._base, lora, self._config, request.seed)
        if request.checkpoint is not None:
            adapter.load(request.checkpoint)
            if not request.with_optimizer:
                adapter.optimizer.restart()
        self._adapters[request.model_id] = adapter

    def _modules_to_adapt(self, spec: AdapterSpec) -> list[str]:
        """Turn Tinker's three switches into the last names of linear layers."""
        base = self._base
        attention = {name.rpartition(".")[2] for name in base.adaptable.layers if "attn" in name or "attention" in name}
        modules: list[str] = []
        if spec.train_attn:
            modules += base.modules & attention
        if spec.train_mlp:
            modules += base.modules - attention
        if spec.train_unembed:
            modules.append(base.head.rpartition(".")[2])
        if not modules:
            raise RequestError("That would train no layer of this model. Set train_attn=True.")
        return modules

    def _step(self, request: AdamStep) -> float:
        adapter = self._adapter(request.model_id)
        if not adapter.has_gradient:  # The pass before may have been refused, and momentum alone must move nothing.
            return 0.0
        adapter.optimizer.tune(request.betas, request.eps, request.weight_decay, request.max_grad_norm)
        grad_norm = adapter.optim_step(request.learning_rate)
        if not math.isfinite(grad_norm):
            raise RequestError("The gradient is not finite, so it is dropped, and the weights are as they were.")
        return grad_norm

    def _export(self, request: ExportAdapter) -> None:
        adapter = self._adapter(request.model_id)
        if self._rank != 0:  # Every rank holds the whole adapter.
            return
        store = WeightStore(request.folder.parent, request.folder.name)
        snapshot = store.snapshot(0)
        write_snapshot(snapshot, EXPORT.apply(adapter.export_weights()))
        store.describe_adapter(LoRAMetadata(config=adapter.adapter, base=request.base_fingerprint))
        checksum = LocalCheckpoint(snapshot).checksum
        store.add(Version(policy=request.tinker_path, number=0, parent=None, checksum=checksum, step=0))
        (request.folder / ADAPTER_FILE).symlink_to(snapshot.name)
        peft_config = adapter.adapter | {"base_model_name_or_path": request.base_name}
        (request.folder / ADAPTER_CONFIG).write_text(json.dumps(peft_config, indent=2))

    def _score(self, request: ScoreTokens) -> Float32Array:
        batch, [target_index] = batch_of([request.datum])
        folder = request.adapter_folder
        if folder is None:
            return self._base.forward(batch).scores.numpy()[target_index]
        if not folder.exists():
            raise RequestError("These sampler weights have been deleted.")
        peft_config, tensors = self._read_adapter(folder, modified=folder.stat().st_mtime_ns)
        return self._base.run(batch, None, peft_config, tensors).scores.numpy()[target_index]

    @functools.lru_cache(1)  # noqa: B019  # There is one instance, which lives as long as the process.
    def _read_adapter(self, folder: Path, *, modified: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Read peft's config and tensors. `modified` keeps a folder that was saved anew from hitting the cache."""
        tensors = safetensors.torch.load_file(folder / ADAPTER_FILE)
        on_device = {name: tensor.to(self._base.world.device, self._base.dtype) for name, tensor in tensors.items()}
        return json.loads((folder / ADAPTER_CONFIG).read_text()), on_device


if __name__ == "__main__":
    serve_rank(TinkerWorker, start_type=StartRequest[Path], request_type=TinkerRankRequest)
