"""The routers of a mixture of experts, in any torch backend: replaying their choices, counting and balancing them.

Replay is from arXiv:2510.11370, and the balancing loss from arXiv:2101.03961, over a whole update (arXiv:2501.11873).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from longrein.models.adapters.base import ExpertRouter
from longrein.trainer.batch import Float32s


@dataclass(frozen=True, kw_only=True)
class MixtureShape:
    """The size of a mixture of experts. Its dense layers count too."""

    layers: int
    experts: int


@dataclass(frozen=True, kw_only=True)
class RoutingTotals:
    """What the routers did with a whole batch. `BatchOutput` says what each number means."""

    expert_loads: Float32s
    rerouted_share: float
    balance_loss: float


class RoutingTally:
    """What this rank's routers have done with a batch so far."""

    def __init__(self, shape: MixtureShape, device: torch.device, *, copies: int) -> None:
        """`copies` is how many ranks route each node alike, as those that split a layer may."""
        self.shape = shape
        self._copies = copies
        self._sums = torch.zeros(shape.layers * shape.experts + 2, device=device)  # One tensor needs one collective.
        self.loads, self.rerouted, self.balance_loss = self._parts(self._sums)

    def totals(self) -> RoutingTotals:
        """Add up the tallies of all ranks. Every rank calls this."""
        sums = self._sums.cpu()
        dist.all_reduce(sums)
        loads, rerouted, balance_loss = self._parts(sums)
        return RoutingTotals(
            expert_loads=(loads / loads.sum(1, keepdim=True).clamp(min=1)).numpy(),
            rerouted_share=float(rerouted / loads.sum().clamp(min=1)),
            balance_loss=float(balance_loss) / self._copies,
        )

    def _parts(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return sums[:-2].view(self.shape.layers, self.shape.experts), sums[-2], sums[-1]


@dataclass(frozen=True, kw_only=True)
class NodeBalance:
    """The load-balancing loss of one micro-batch. See `RouterBalance`."""

    node_weights: Tensor
    """For each node, the sum of the weights of the targets that it predicts."""
    coefficients: Tensor  # [layers, experts]


@dataclass(kw_only=True)
class Routing:
    """What the routers are to do in one micro-batch. Only the nodes that predict a target are counted and balanced."""

    tally: RoutingTally
    target_counts: Tensor
    """How many targets each node predicts."""
    recorded_experts: Tensor | None = None
    """The experts to replay, as [nodes, layers, chosen], with -1 where none was recorded."""
    balance: NodeBalance | None = None
    tallied_layers: set[int] = field(default_factory=set)
    """The layers that are in the tally already. Activation checkpointing runs each twice."""


class RoutingReplay:
    """Takes over one router's forward method, so that the router follows the `routing` that is set here."""

    routing: Routing | None = None

    def __init__(self, router: ExpertRouter, *, sequence_rank: int = 0) -> None:
        """`sequence_rank` says which run of the nodes the router sees, if the ranks divide them."""
        self._router = router
        self._layer = router.layer
        self._sequence_rank = sequence_rank
        self._plain_forward = router.module.forward
        router.module.forward = self._forward

    def _forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        routing = self.routing
        assert routing is not None
        rows = hidden.flatten(0, -2)
        nodes = slice(self._sequence_rank * len(rows), (self._sequence_rank + 1) * len(rows))
        is_first_run = self._layer not in routing.tallied_layers
        routing.tallied_layers.add(self._layer)

        if routing.balance is not None:
            loss = self._balance_loss(routing.balance, rows, nodes)
            hidden = _AttachAuxLoss.apply(hidden, loss)
            if is_first_run:
                routing.tally.balance_loss.add_(loss.detach())

        def choose(preferred: Tensor) -> Tensor:
            chosen = preferred
            if routing.recorded_experts is not None:
                recorded = routing.recorded_experts[nodes, self._layer].long()
                chosen = recorded.where(recorded >= 0, preferred)
            if is_first_run:
                self._count(routing, nodes, chosen, preferred)
            return chosen

        with _TopKOverride((len(rows), self._router.expert_count), choose):
            return self._plain_forward(hidden, *args, **kwargs)

    def _balance_loss(self, balance: NodeBalance, rows: Tensor, nodes: slice) -> Tensor:
        probabilities = self._router.logits(rows).softmax(-1)
        return balance.node_weights[nodes] @ probabilities @ balance.coefficients[self._layer]

    def _count(self, routing: Routing, nodes: slice, chosen: Tensor, preferred: Tensor) -> None:
        counts = routing.target_counts[nodes]
        routing.tally.loads[self._layer].index_add_(0, chosen.ravel(), counts.repeat_interleave(chosen.shape[1]))
        changed = (chosen[:, :, None] != preferred[:, None]).all(2).sum(1)
        routing.tally.rerouted.add_(counts @ changed.float())


class _TopKOverride(TorchFunctionMode):
    """Replaces a router's choice. Each scores its experts in its own way, but all take a top-k of [nodes, experts]."""

    def __init__(self, shape: tuple[int, int], choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._shape = shape
        self._choose = choose

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].shape != self._shape:
            return result
        chosen = self._choose(result.indices)
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))


class _AttachAuxLoss(torch.autograd.Function):
    """Passes a tensor on, and adds a term to the loss that its gradient comes from. That may be on another rank."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, term: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
