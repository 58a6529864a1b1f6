"""One rank of the Tinker server's trainer: the base model, and each client's adapter on it."""

import functools
import gc
import json
import math
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch.distributed as dist

from longrein.runtime.stopping import leave_stopping_to_the_parent
from longrein.tinker.checkpoints import Shape
from longrein.tinker.losses import Datum, Floats, Settings, batch_of, run_loss
from longrein.trainer.backends.parallel_dims import ParallelDims, join
from longrein.trainer.backends.shared_base import AdapterPolicy, SharedBase
from longrein.trainer.config import BackendConfig, Lora
from longrein.types.errors import Fault, LongreinError, RequestError
from longrein.types.versions import LoRAMetadata, Version
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE
from longrein.weights.local_checkpoint import LocalCheckpoint, write_snapshot
from longrein.weights.store import WeightStore


class Adapters:
    """Every rank gets each call, with the same arguments."""

    def start(self, model: Path, config: BackendConfig, rendezvous: str) -> None:
        world = ParallelDims(config, join(rendezvous, rank := int(sys.argv[2]), config.ranks, rank))
        self._base, self._config = SharedBase(model, config, world), config
        self._policies: dict[str, AdapterPolicy] = {}
        gc.freeze()

    def create(self, model: str, shape: Shape, seed: int, state: Path | None, with_optimizer: bool) -> None:
        base = self._base
        attention = {name.rpartition(".")[2] for name in base.adaptable.layers if "attn" in name or "attention" in name}
        parts = [
            (shape.train_attn, base.modules & attention),
            (shape.train_mlp, base.modules - attention),
            (shape.train_unembed, {base.head.rpartition(".")[2]}),
        ]
        if not (modules := [name for wanted, names in parts if wanted for name in names]):
            raise RequestError("That would train no layer of this model. Set train_attn=True.")
        policy = AdapterPolicy(base, Lora(rank=shape.rank, modules=modules), self._config, seed)
        if state is not None:
            policy.load(state)
            if not with_optimizer:
                policy.optimizer.restart()
        self._policies[model] = policy

    def unload(self, model: str) -> None:
        self._policies.pop(model, None)

    def run(
        self, model: str, data: Sequence[Datum], loss: str, settings: Settings, backward: bool
    ) -> tuple[list[Floats], float]:
        return run_loss(self._policy(model), data, loss, settings, backward)

    def step(self, model: str, adam: dict[str, float]) -> float:
        """Gives the gradient's norm. With none, momentum moves nothing: the pass before it may have been refused."""
        if not (policy := self._policy(model)).has_gradient:
            return 0.0
        betas = adam["beta1"], adam["beta2"]
        policy.optimizer.tune(betas, adam["eps"], adam["weight_decay"], adam["grad_clip_norm"] or math.inf)
        if not math.isfinite(norm := policy.optim_step(adam["learning_rate"])):
            raise RequestError("The gradient is not finite, so it is dropped, and the weights are as they were.")
        return norm

    def save(self, model: str, folder: Path) -> None:
        self._policy(model).save(folder).result()

    def export(self, model: str, folder: Path, path: str, base: str, fingerprint: str) -> None:
        """As a store of one version for the engines, whose file is also that of a peft adapter."""
        policy, store = self._policy(model), WeightStore(folder.parent, folder.name)
        if dist.get_rank() == 0:
            write_snapshot(store.snapshot(0), policy.export_weights())
            store.describe_adapter(LoRAMetadata(policy.adapter, fingerprint))
            store.add(Version(path, 0, None, LocalCheckpoint(store.snapshot(0)).checksum, 0))
            (folder / ADAPTER_FILE).symlink_to(store.snapshot(0).name)
            (folder / ADAPTER_CONFIG).write_text(
                json.dumps(policy.adapter | {"base_model_name_or_path": base}, indent=2)
            )

    def score(self, exported: Path | None, datum: Datum) -> Floats:
        """Under an exported adapter, or the base alone."""
        batch, [places] = batch_of([datum])
        if exported is None:
            return self._base.forward(batch).scores.numpy()[places]
        if not exported.exists():
            raise RequestError("These sampler weights have been deleted.")
        return self._base.run(batch, None, *self._read(exported, exported.stat().st_mtime_ns)).scores.numpy()[places]

    def _policy(self, model: str) -> AdapterPolicy:
        if model not in self._policies:
            raise RequestError(f"The model {model} has been unloaded.")
        return self._policies[model]

    @functools.lru_cache(1)  # noqa: B019  # There is one instance, which lives as long as the process.
    def _read(self, folder: Path, _: int) -> tuple[dict[str, Any], dict[str, Any]]:
        tensors = safetensors.torch.load_file(folder / ADAPTER_FILE)
        held = {name: each.to(self._base.world.device, self._base.dtype) for name, each in tensors.items()}
        return json.loads((folder / ADAPTER_CONFIG).read_text()), held


def main(channel: "Connection[Any, Any]") -> None:
    leave_stopping_to_the_parent()
    adapters = Adapters()
    while True:
        method, arguments = channel.recv()
        try:
            answer = getattr(adapters, method)(*arguments)
        except LongreinError as error:
            answer = error
        except Exception as error:  # Such as too little memory for one client's batch.
            if method == "start" or dist.get_world_size() > 1:  # The others may be waiting in a collective.
                raise
            traceback.print_exc()
            answer = Fault(f"The trainer failed: {type(error).__name__}: {error}")
        channel.send(answer)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
