"""The baseline for throughput: a training loop in plain transformers, on sequences that are packed end to end."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from longrein.runtime.accelerator import default_device, runs_triton


class PackedTransformers:
    """fp32 weights with bf16 arithmetic on a GPU, fused AdamW, and logits only where there are targets."""

    def __init__(self, folder, budget):
        self._device = default_device()
        self._budget = budget
        self._packs = runs_triton(self._device)
        # Both kernels skip the pairs of tokens that are in different sequences. Plain attention would compute them,
        # so without a kernel each pass has one sequence.
        kernel = "flash_attention_2" if is_flash_attn_2_available() else "flex_attention"
        attention = kernel if self._packs else "sdpa"
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation=attention)
        self.model.to(self._device).train()
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)

    def update(self, batch):
        """Take one step on the sum of the targets' negative logprobs."""
        for samples in self._passes(batch.samples):
            self.loss(samples, batch.tokens).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def loss(self, samples, tokens):
        """Run some samples as one row. transformers sees where each begins by its position ids."""
        starts = np.cumsum([0, *(len(sample.ids) for sample in samples[:-1])])
        ids = self._joined(sample.ids for sample in samples)
        position_ids = self._joined(np.arange(len(sample.ids)) for sample in samples)
        kept = self._joined(sample.positions + start for sample, start in zip(samples, starts, strict=True))
        targets = self._joined(tokens[sample.target_index] for sample in samples)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type != "cpu"):
            output = self.model(ids[None], position_ids=position_ids[None], logits_to_keep=kept, use_cache=False)
        return torch.nn.functional.cross_entropy(output.logits[0].float(), targets, reduction="sum")

    def _passes(self, samples):
        count = self._budget // max(len(sample.ids) for sample in samples) if self._packs else 1
        return [samples[first : first + count] for first in range(0, len(samples), count)]

    def _joined(self, arrays):
        return torch.tensor(np.concatenate(list(arrays)), dtype=torch.int64, device=self._device)
