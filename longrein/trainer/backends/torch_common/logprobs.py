"""Logprobs and entropies from hidden states, a few rows at a time. No [targets, vocabulary] tensor is ever held."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_FEWEST_CHUNK_LOGITS = 2**24
_MOST_CHUNK_LOGITS = 2**28


def token_scores(
    hidden: Tensor,
    head: Tensor,
    tokens: Tensor,
    temperatures: Tensor,
    cap: float = 0.0,
    adapter: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turn [targets, width] states and the [vocabulary, width] head into [targets] logprobs and entropies in fp32.

    `adapter` has further columns of the head that are trained apart from it. `hidden` is then that much wider.
    """
    logprobs, entropies, _ = _ChunkedScores.apply(hidden, head, tokens, temperatures, cap, adapter)
    return logprobs, entropies


def token_scores_across(
    ranks: dist.ProcessGroup, hidden: Tensor, head: Tensor, tokens: Tensor, temperatures: Tensor
) -> tuple[Tensor, Tensor]:
    """Do as `token_scores` does, where each rank has some rows of the head and counts `tokens` from its first.

    The ranks exchange only four numbers for each target.
    """
    is_here = (tokens >= 0) & (tokens < len(head))
    local_scores = _ChunkedScores.apply(hidden, head, tokens.where(is_here, 0), temperatures, 0.0, None)
    local = torch.stack([*local_scores, is_here])
    parts = [torch.empty_like(local) for _ in range(ranks.size())]
    dist.all_gather(parts, local.detach(), ranks)
    parts[ranks.rank()] = local  # Every rank works out the same loss, and follows its gradient into its own rows.
    logprobs, entropies, log_normalizers, holds_token = torch.stack(parts, 1)
    log_shares = log_normalizers.log_softmax(0)  # Each rank's share of the probability.
    return (holds_token * (logprobs + log_shares)).sum(0), (log_shares.exp() * (entropies - log_shares)).sum(0)


def logits_of(hidden: Tensor, head: Tensor, adapter: Tensor | None) -> Tensor:
    """Multiply the states by the head, and their further columns by the adapter."""
    width = head.shape[1]
    logits = hidden[:, :width] @ head.T
    return logits if adapter is None else logits.addmm_(hidden[:, width:], adapter.T)


def capped(logits: Tensor, cap: float) -> Tensor:
    """Return the logits in fp32, under a soft cap unless `cap` is 0."""
    return cap * (logits.float() / cap).tanh() if cap else logits.float()


class _ChunkedScores(torch.autograd.Function):
    """Gives the logprobs, the entropies and the logs of the softmax's denominators.

    The backward pass computes each chunk's logits again. In it, `d_x` is the loss's derivative by `x`.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, tokens: Tensor, temperatures: Tensor, cap: float, adapter: Tensor | None
    ) -> Any:
        logprobs = temperatures.new_empty(len(tokens), dtype=torch.float32)
        entropies = torch.empty_like(logprobs)
        log_normalizers = torch.empty_like(logprobs)
        for rows in row_chunks(hidden, head):
            # One name holds each [rows, vocabulary] tensor in turn, so that the one before is freed.
            values = capped(logits_of(hidden[rows], head, adapter), cap).div_(temperatures[rows, None])
            token_logits = values.gather(1, tokens[rows, None])[:, 0]
            values = values.log_softmax(-1)
            logprobs[rows] = values.gather(1, tokens[rows, None])[:, 0]
            log_normalizers[rows] = token_logits - logprobs[rows]
            entropies[rows] = -values.exp().mul_(values).sum(-1)
        ctx.save_for_backward(hidden, head, tokens, temperatures, entropies, adapter)
        ctx.set_materialize_grads(False)
        ctx.cap = cap
        return logprobs, entropies, log_normalizers

    @staticmethod
    def backward(
        ctx: Any, d_logprobs: Tensor | None, d_entropies: Tensor | None, d_log_normalizers: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, head, tokens, temperatures, entropies, adapter = ctx.saved_tensors
        width = head.shape[1]
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(entropies)
        d_hidden = torch.empty_like(hidden)
        d_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_adapter = None if adapter is None else torch.zeros_like(adapter, dtype=torch.float32)
        for rows in row_chunks(hidden, head):
            logits = capped(logits_of(hidden[rows], head, adapter), ctx.cap)
            cap_slopes = 1 - (logits / ctx.cap).square() if ctx.cap else None
            all_logprobs = logits.div_(temperatures[rows, None]).log_softmax(-1)
            del logits

            # By a logit, the token's logprob changes by [it is the token] - p, and the entropy by -p (log p + H).
            factors = d_logprobs[rows, None].clone()
            if d_log_normalizers is not None:
                factors = factors - d_log_normalizers[rows, None]
            if d_entropies is not None:
                factors = (all_logprobs + entropies[rows, None]).mul_(d_entropies[rows, None]).add_(factors)
            d_logits = all_logprobs.exp_().mul_(factors.div_(-temperatures[rows, None]))
            d_logits.scatter_add_(1, tokens[rows, None], d_logprobs[rows, None] / temperatures[rows, None])
            if cap_slopes is not None:
                d_logits.mul_(cap_slopes)
            del all_logprobs, factors, cap_slopes
            d_logits = d_logits.to(head.dtype)

            d_hidden[rows, :width] = d_logits @ head
            if d_adapter is not None:
                d_hidden[rows, width:] = d_logits @ adapter
                d_adapter += d_logits.T @ hidden[rows, width:]
            if d_head is not None and head.dtype == torch.float32:
                d_head.addmm_(d_logits.T, hidden[rows, :width])
            elif d_head is not None:
                d_head += d_logits.T @ hidden[rows, :width]
            del d_logits
        return d_hidden, None if d_head is None else d_head.to(head.dtype), None, None, None, d_adapter


def row_chunks(hidden: Tensor, head: Tensor) -> list[slice]:
    """Cut the targets into chunks whose two fp32 tensors of logits take half as much memory as the head's gradient.

    Each chunk adds into the whole of that gradient, so smaller chunks would spend much of their time moving it.
    """
    logits = min(max(head.numel() // 4, _FEWEST_CHUNK_LOGITS), _MOST_CHUNK_LOGITS)
    rows = max(1, logits // len(head))
    return [slice(first, first + rows) for first in range(0, len(hidden), rows)]
