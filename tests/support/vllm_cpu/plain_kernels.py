"""Plain PyTorch in place of the C++ kernels that vLLM's own CPU worker calls. Importing it installs them.

They serve causal attention without speculation. A request has a row in the batch, and a slot in the worker's state.
"""

from contextlib import nullcontext
from itertools import pairwise

import plain_quantized  # noqa: F401
import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()  # As on the platform that vLLM knows for a CPU.


class AttentionBackend(CPUAttentionBackend):
    @classmethod
    def get_supported_head_sizes(cls):
        return []  # Any.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [16]


def kernel(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def requests(slots, query_starts):
    """Each request's row and slot, and where its tokens start and end in the batch."""
    for row, (slot, (start, end)) in enumerate(zip(slots.tolist(), pairwise(query_starts.tolist()), strict=False)):
        yield row, slot, start, end


@kernel
def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, query_starts, all_ids, prefill_lengths, computed):
    for _, slot, start, end in requests(slots, query_starts):
        if computed[slot] < prefill_lengths[slot]:
            input_ids[start:end] = all_ids[slot, computed[slot] : computed[slot] + end - start]


@kernel
def prepare_pos_seq_lens_cpu(slots, query_starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, start, end in requests(slots, query_starts):
        lengths[row] = computed[slot] + end - start
        positions[start:end] = torch.arange(computed[slot], lengths[row])


@kernel
def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, query_starts, lengths, prefill_lengths, *_):
    for row, slot, _, end in requests(slots, query_starts):
        if lengths[row] > prefill_lengths[slot]:
            input_ids[end - 1] = last_sampled[slot]
    return query_starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(slots, computed, last_sampled, counts, sampled, num_sampled, _, query_starts, all_ids, totals):
    for row, slot, start, end in requests(slots, query_starts):
        computed[slot] += end - start
        if num_sampled[row]:
            last_sampled[slot] = all_ids[slot, totals[slot]] = token = int(sampled[row, 0])
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1


@kernel
def gather_block_table_cpu(block_table, output, slots, block_counts, _):
    for row, slot in enumerate(slots.tolist()):
        output[row, : block_counts[slot]] = block_table[slot, : block_counts[slot]]


@kernel
def compute_slot_mapping_cpu(block_table, places, slots, query_starts, positions, block_size, enabled, padding):
    places.fill_(padding)
    for _, slot, start, end in requests(slots, query_starts):
        own_positions = positions[start:end]
        places[start:end] = block_table[slot, own_positions // block_size] * block_size + own_positions % block_size


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    tokens = []
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if temperatures[slot] == 0:
            tokens.append(row.argmax())
            continue
        generator = torch.Generator().manual_seed(hash((int(seeds[slot]), position)) % 2**32)
        scaled = row / temperatures[slot] if apply_temperature else row
        tokens.append(scaled.float().softmax(0).multinomial(1, generator=generator)[0])
    return torch.stack(tokens)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, places, *_, **__):
    block_size = key_cache.size(2)  # A cache is [blocks, heads, block size, head size].
    tokens = (places >= 0).nonzero()[:, 0]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[places[tokens] // block_size, :, places[tokens] % block_size] = new[tokens]


@kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for row, _, start, end in requests(seq_lens, query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.size(2))]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


_library = torch.library.Library("_C", "FRAGMENT")
_library.define("init_cpu_memory_env(int[] nodes) -> ()")
_library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
