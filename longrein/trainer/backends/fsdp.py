"""A policy on torch's FSDP2. One process is a world of one."""

import itertools
import math
import re
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import safetensors
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from longrein.core.errors import LongreinError
from longrein.core.tree_attention import tree_obstacle
from longrein.trainer.backends import attention, lora
from longrein.trainer.backends.optimizer import Optimizer
from longrein.trainer.backends.policy import Head, LossFunction, Output
from longrein.trainer.backends.scorer import Scorer
from longrein.trainer.backends.sharding import read_model, shard
from longrein.trainer.backends.world import World
from longrein.trainer.config import BackendConfig
from longrein.trainer.packing import Forest, PackedTree
from longrein.trainer.targets import Batch
from longrein.weights.replica import NamedTensor

_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}
_OTHER_PARTS = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|mtp)\.")
"""What a checkpoint may have beside the language model, which is all that is loaded. It is passed on as it is."""


class FsdpPolicy:
    def __init__(
        self, folder: Path, config: BackendConfig, world: World, head: Head = "tokens", *, frozen: bool = False
    ) -> None:
        self._folder, self._config, self._world = folder, config, world
        # bf16 arithmetic is many times slower on a CPU, so there the rounded values are held in fp32.
        precision = config.precision or ("bf16" if world.device.type == "cuda" else "fp32")
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._model = read_model(folder, head, dtype).requires_grad_(not frozen)
        self.obstacle = tree_obstacle(self._model)
        """Why the model is run one sequence at a time, if it is."""
        if self.obstacle is None:
            self._model.set_attn_implementation(attention.NAME)
        elif config.context_parallel > 1:
            raise LongreinError(f"{self.obstacle}, so its tokens cannot be split. Set trainer.context_parallel = 1.")
        self.adapter = lora.add_adapter(self._model, config.lora, head) if config.lora and not frozen else None
        self._scorer: Any = Scorer(self._model, head)
        shard(self._scorer, config, world, dtype)
        self.trained = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        self._optimizer = None if frozen else Optimizer(self.trained, config, dtype)
        self._saving: list[Future[None]] = []
        if frozen:  # As version 0 is, so that a policy starts with no KL from its reference.
            for parameter in self._model.parameters():
                parameter.to_local().copy_(parameter.to_local().bfloat16())

    @torch.no_grad()
    def forward(self, batch: Batch) -> Output:
        return self._run(batch, None)

    def forward_base(self, batch: Batch) -> Output:
        with lora.adapter_off(self._model):
            return self.forward(batch)

    def forward_backward(self, batch: Batch, loss: LossFunction) -> Output:
        return self._run(batch, loss)

    def optim_step(self, learning_rate: float) -> float:
        assert self._optimizer is not None
        wait(self._saving)
        return self._optimizer.step(learning_rate)

    def save(self, folder: Path) -> Future[None]:
        assert self._optimizer is not None
        self._saving = [self._world.writing.submit(self._optimizer.save, folder, self._world.writers)]
        return self._saving[0]

    def load(self, folder: Path) -> None:
        assert self._optimizer is not None
        self._optimizer.load(folder)

    def export_weights(self) -> Iterator[NamedTensor]:
        if self.adapter is not None:
            yield from (_named(lora.saved_name(name), self._whole(each)) for name, each in self.trained.items())
            return
        tied = {name for name, _ in self._model.named_parameters(remove_duplicate=False)} - set(self.trained)
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self._model.state_dict().items():
            if name not in tied:
                modules.setdefault(name.rpartition(".")[0], {})[name] = tensor
        exported = set()
        for tensors in modules.values():
            whole = {name: self._whole(tensor) for name, tensor in tensors.items()}
            # transformers fuses some tensors as it loads them, such as a layer's experts. Engines want them apart.
            for name, tensor in revert_weight_conversion(self._model, whole).items():
                exported.add(name)
                yield _named(name, tensor)
        if not any(map(_OTHER_PARTS.search, exported)):
            yield from itertools.starmap(_named, _other_parts(self._folder))

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        rounded: Any = tensor.detach().to(self._world.device, torch.bfloat16)
        whole: Tensor = rounded.full_tensor()
        return whole

    def _run(self, batch: Batch, loss: LossFunction | None) -> Output:
        forest, data = Forest(batch.samples), self._world.data
        trees = forest.sequences() if self.obstacle else forest.trees(self._config.micro_batch_tokens, data.size())
        results = torch.zeros(2, len(batch.targets))
        for index in range(data.get_local_rank(), math.ceil(len(trees) / data.size()) * data.size(), data.size()):
            # Ranks gather each layer together, so one with no tree left runs a lone token with no target.
            positions, places, inputs = self._share_of(trees[index] if index < len(trees) else _IDLE)
            targets = batch.targets[places].to(self._world.device)
            scores, entropies = self._scorer(positions, targets, **inputs)
            if loss is not None:
                (loss(scores, entropies, targets) if len(places) else scores.sum()).backward()
            if self._world.tensor.get_local_rank() == 0:
                results[:, places] = torch.stack([scores, entropies]).detach().cpu()
        self._scorer.reshard()
        dist.all_reduce(results)
        return Output(results[0], results[1], sum(map(len, trees)), len(forest))

    def _share_of(self, tree: PackedTree) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """This rank's run of the nodes, and the targets that those predict."""
        device, context, inputs = self._world.device, self._world.context, {}
        if self.obstacle is None:
            tree = tree.padded(math.lcm(context.size(), attention.FLEX_BLOCK if device.type == "cuda" else 1))
            inputs["tree"] = attention.TreeAttention(tree, device, context)
        size = len(tree) // context.size()
        first = size * context.get_local_rank()
        own = (first <= tree.positions) & (tree.positions < first + size)
        tokens, depths = (each[None, first : first + size].to(device) for each in (tree.tokens, tree.depths))
        positions = (tree.positions[own] - first).to(device)
        return positions, tree.places[own], {"input_ids": tokens, "position_ids": depths, **inputs}


_IDLE = PackedTree(*(torch.tensor(values, dtype=torch.long) for values in ([0], [0], [1], [], [])))


def _other_parts(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in filter(_OTHER_PARTS.search, file.keys()))


def _named(name: str, tensor: Tensor) -> NamedTensor:
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return NamedTensor(name, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), data.view(f"<u{tensor.element_size()}"))
