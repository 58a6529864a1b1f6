"""A policy on torch's FSDP2. One process is a world of one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from longrein.core.tree_attention import check_tree_attention, load_model, tree_mask
from longrein.trainer.backends.policy import LossFunction
from longrein.trainer.config import TrainerConfig
from longrein.trainer.packing import PackedTree
from longrein.weights.replica import NamedTensor

_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}


class FsdpPolicy:
    """Keeps fp32 master weights, and computes with their bf16 rounding."""

    def __init__(self, model: Path, config: TrainerConfig, device: torch.device) -> None:
        self._config = config
        self.device = device
        # bf16 arithmetic is many times slower on a CPU, so there the rounded values are held in fp32.
        self._dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._model = load_model(model, torch.float32)
        check_tree_attention(self._model)
        _shard(self._model, device, self._dtype)
        self._parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        self.masters = self._parameters
        if self._dtype == torch.float32:
            self.masters = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        self._optimizer = torch.optim.AdamW(
            self.masters.values(), config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        for master in self.masters.values():
            # Made now, so that a checkpoint has something to load into.
            moments = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
            self._optimizer.state[master] = {"step": torch.zeros((), device=device), **moments}
        self._round()

    @torch.no_grad()
    def forward(self, trees: Sequence[PackedTree]) -> list[Tensor]:
        return self._run(trees, None)

    def forward_backward(self, trees: Sequence[PackedTree], loss: LossFunction) -> list[Tensor]:
        return self._run(trees, loss)

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    def optim_step(self) -> float:
        for name, gradient in self.gradients().items():
            self.masters[name].grad = gradient
        norm = _whole(torch.nn.utils.clip_grad_norm_(self.masters.values(), self._config.max_grad_norm))
        if norm.isfinite():
            self._optimizer.step()
            self._round()
        self._optimizer.zero_grad()
        self._model.zero_grad()
        return float(norm)

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), checkpoint_id=folder)  # type: ignore[attr-defined]

    def load(self, folder: Path) -> None:
        dcp.load(self._state(), checkpoint_id=folder)  # type: ignore[attr-defined]
        self._round()

    def export_weights(self) -> Iterator[NamedTensor]:
        tied = {name for name, _ in self._model.named_parameters(remove_duplicate=False)} - set(self.masters)
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self._model.state_dict().items():
            if name not in tied:
                modules.setdefault(name.rpartition(".")[0], {})[name] = tensor
        for tensors in modules.values():
            whole = {name: _whole(t.bfloat16()) if name in self.masters else t for name, t in tensors.items()}
            # transformers fuses some tensors as it loads them, such as a layer's experts. Engines want them apart.
            for name, tensor in revert_weight_conversion(self._model, whole).items():
                data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
                bits = data.view(f"<u{tensor.element_size()}")
                yield NamedTensor(name, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), bits)

    def _run(self, trees: Sequence[PackedTree], loss: LossFunction | None) -> list[Tensor]:
        rank, world = dist.get_rank(), dist.get_world_size()
        results: dict[int, Tensor] = {}
        for first in range(0, len(trees), world):
            # Ranks gather each layer together, so one with no tree left repeats another and adds nothing.
            own = first + rank < len(trees)
            tree = trees[first + rank if own else first]
            logprobs = self._logprobs(tree)
            if loss is not None:
                (loss(logprobs, tree.targets.to(self.device)) if own else logprobs.sum() * 0).backward()
            if own:
                results[first + rank] = logprobs.detach().cpu()
        self._model.reshard()
        gathered: list[Any] = [None] * world
        dist.all_gather_object(gathered, results)
        return [gathered[index % world][index] for index in range(len(trees))]

    def _logprobs(self, tree: PackedTree) -> Tensor:
        targets, depths = tree.targets.to(self.device), tree.depths.to(self.device)
        nodes, rows = targets.positions.unique(return_inverse=True)
        logits = self._model(
            input_ids=tree.tokens.to(self.device)[None],
            position_ids=depths[None],
            attention_mask=tree_mask(self._model, tree.ancestors(self.device), depths, depths, self._dtype),
            logits_to_keep=nodes,
            use_cache=False,
        ).logits[0]
        scaled = logits[rows].float() / targets.temperatures[:, None]
        return -torch.nn.functional.cross_entropy(scaled, targets.tokens, reduction="none")

    @torch.no_grad()
    def _round(self) -> None:
        if self.masters is not self._parameters:  # On a GPU, FSDP rounds as it gathers.
            for name, master in self.masters.items():
                self._parameters[name].copy_(master.bfloat16())

    def _state(self) -> dict[str, Any]:
        return {name: {"master": m.detach(), **self._optimizer.state[m]} for name, m in self.masters.items()}


def _shard(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in (*reversed(layers), model):
        sharded = fully_shard(module, mesh=mesh, mp_policy=precision)
        # The loss is already weighted for the whole step, so ranks add their gradients and do not average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
