"""The recurrent layers of transformers' hybrid models, with forward methods that take a tree.

transformers' own methods take one sequence, and on a CPU their backward pass is quadratic in its length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from longrein.models.recurrence.inputs import ScanInputs
from longrein.models.recurrence.kernels import kernels_for


class Recurrence(Protocol):
    """Where a recurrent layer gets what the tokens before each node left behind.

    A model's forward pass takes one as its `recurrence`. The trainer's knows the tree of a micro-batch, and the
    built-in engine's also knows the cached states from which the pass goes on. `layer` is the layer's number.
    """

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, *, layer: int) -> Tensor:
        """Apply a causal convolution of [channels, width] and SiLU to inputs of [nodes, channels]."""

    def scan(self, inputs: ScanInputs, *, layer: int) -> Tensor:
        """Return each node's output, as [nodes, heads, value width]."""


def recurrent_layers(model: Any) -> list[Any]:
    """Return the model's recurrent layers that can take a tree. The kernels have SiLU as their only activation."""
    return [layer for layer in model.modules() if type(layer).__name__ in _FORWARDS and layer.activation == "silu"]


def use_tree_recurrence(model: Any, device: torch.device) -> None:
    """Make the model's recurrent layers take a `Recurrence`. Refuses if it has any and the device has no kernels."""
    for layer in recurrent_layers(model):
        kernels_for(device)
        layer.forward = partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor, *, recurrence: Recurrence, **_: Any) -> Tensor:
    return _FORWARDS[type(layer).__name__](layer, hidden_states.squeeze(0), recurrence)[None]


def _qwen3_5(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    return _gated_delta_net(
        layer,
        recurrence,
        query_key_value=layer.in_proj_qkv(hidden),
        gate=layer.in_proj_z(hidden),
        beta_logits=layer.in_proj_b(hidden),
        time_step=layer.in_proj_a(hidden),
    )


def _qwen3_next(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """Run the same layer as Qwen3.5's, whose projections are here fused and ordered by key head."""
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden)[None], layer.in_proj_ba(hidden)[None])
    query, key, value, gate, beta_logits, time_step = (part.squeeze(0).flatten(1) for part in parts)
    return _gated_delta_net(
        layer,
        recurrence,
        query_key_value=torch.cat([query, key, value], 1),
        gate=gate,
        beta_logits=beta_logits,
        time_step=time_step,
    )


def _gated_delta_net(
    layer: Any, recurrence: Recurrence, *, query_key_value: Tensor, gate: Tensor, beta_logits: Tensor, time_step: Tensor
) -> Tensor:
    query, key, value = _convolve(layer, query_key_value, recurrence, [layer.key_dim, layer.key_dim, layer.value_dim])
    inputs = ScanInputs(
        query=query.unflatten(1, (-1, layer.head_k_dim)),
        key=key.unflatten(1, (-1, layer.head_k_dim)),
        value=value.unflatten(1, (-1, layer.head_v_dim)),
        log_decay=-layer.A_log.float().exp() * functional.softplus(time_step.float() + layer.dt_bias),
        beta=beta_logits.sigmoid(),
    )
    outputs = recurrence.scan(inputs, layer=layer.layer_idx)
    projected: Tensor = layer.out_proj(layer.norm(outputs, gate.view_as(outputs)).flatten(1))
    return projected


def _mamba2(layer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    """Run Nemotron-H's Mamba-2 layer. What its paper calls x, B and C are the value, the key and the query."""
    gate, value_key_query, time_step = layer.in_proj(hidden).split(
        [layer.intermediate_size, layer.conv_dim, layer.num_heads], 1
    )
    key_size = layer.n_groups * layer.ssm_state_size
    value, key, query = _convolve(layer, value_key_query, recurrence, [layer.intermediate_size, key_size, key_size])
    value = value.unflatten(1, (-1, layer.head_dim))
    time_step = functional.softplus(time_step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    inputs = ScanInputs(
        query=query.unflatten(1, (-1, layer.ssm_state_size)),
        key=key.unflatten(1, (-1, layer.ssm_state_size)),
        value=(value * time_step[..., None]).to(value.dtype),
        log_decay=-layer.A_log.float().exp() * time_step,
    )
    outputs = recurrence.scan(inputs, layer=layer.layer_idx) + layer.D[:, None] * value
    projected: Tensor = layer.out_proj(layer.norm(outputs.flatten(1), gate).to(hidden.dtype))
    return projected


def _convolve(layer: Any, inputs: Tensor, recurrence: Recurrence, part_sizes: list[int]) -> tuple[Tensor, ...]:
    """Apply the layer's convolution, and split its channels into parts."""
    outputs = recurrence.convolve(inputs, layer.conv1d.weight.squeeze(1), layer.conv1d.bias, layer=layer.layer_idx)
    return outputs.split_with_sizes(part_sizes, 1)


_FORWARDS: dict[str, Callable[[Any, Tensor, Recurrence], Tensor]] = {
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "NemotronHMamba2Mixer": _mamba2,
}
"""For the name of each class of layer, a function of the layer and its input of [nodes, width]."""
