"""The routers of a mixture of experts, in any backend: replaying their choices, counting and balancing them.

Replay is from arXiv:2510.11370, and the balancing loss from arXiv:2101.03961, over a whole update (arXiv:2501.11873).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Routing:
    """For one pass. Only the nodes that predict a target are counted and balanced."""

    def __init__(
        self,
        nodes: int,
        positions: Tensor,
        weights: Tensor,
        routes: Tensor | None,
        prices: Tensor | None,
        tally: Tensor,
    ) -> None:
        """`routes` is [nodes, layers, chosen], with -1 where none was recorded, and `prices` is [layers, experts].

        To each layer's row of `tally` go its experts' loads, and last the choices that replay changed.
        """
        self.routes, self.tally = routes, tally
        self.prices = None if prices is None else prices.to(tally.device)
        self.counts = positions.bincount(minlength=nodes).float()
        self.weights = (
            self.counts if prices is None else torch.zeros_like(self.counts).index_add_(0, positions, weights)
        )
        self.counted: set[int] = set()
        """Layers, as activation checkpointing runs each twice."""


def is_router(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("Router") and isinstance(getattr(module, "weight", None), Tensor)


def steer(router: Any, layer: int, run: int = 0) -> None:
    """From now on it obeys the `Routing` in its `following` attribute. `run` says which of the nodes it sees."""
    forward = router.forward

    def steered(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        routing, rows = router.following, hidden.flatten(0, -2)
        nodes = slice(run * len(rows), (run + 1) * len(rows))
        if routing.prices is not None and torch.is_grad_enabled():
            bias = getattr(router, "bias", None)
            logits = rows.float() @ router.weight.float().T + (0 if bias is None else bias.float())
            hidden = _AlsoMinimise.apply(hidden, routing.weights[nodes] @ logits.softmax(-1) @ routing.prices[layer])
        with _Choosing((len(rows), len(router.weight)), lambda own: _choose(routing, layer, nodes, own)):
            return forward(hidden, *args, **kwargs)

    router.forward = steered


def _choose(routing: Routing, layer: int, nodes: slice, own: Tensor) -> Tensor:
    chosen = own
    if routing.routes is not None:
        recorded = routing.routes[nodes, layer].long()
        chosen = recorded.where(recorded >= 0, own)
    if layer not in routing.counted:
        routing.counted.add(layer)
        counts, changed = routing.counts[nodes], (chosen[:, :, None] != own[:, None]).all(2).sum(1)
        routing.tally[layer].index_add_(0, chosen.ravel(), counts.repeat_interleave(chosen.shape[1]))
        routing.tally[layer, -1] += counts @ changed.float()
    return chosen


class _Choosing(TorchFunctionMode):
    """Each architecture scores its experts in its own way, but all then take a top-k of a [nodes, experts] tensor."""

    def __init__(self, shape: tuple[int, int], choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._shape, self._choose = shape, choose

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape != self._shape:
            return result
        chosen = self._choose(result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


class _AlsoMinimise(torch.autograd.Function):
    """Passes a tensor on, and adds a term to the loss that its gradient comes from. That may be on another rank."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, term: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
