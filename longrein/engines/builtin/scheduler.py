"""Continuous batching: each step runs the next tokens of every request as one tree."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from tokenizers import Tokenizer

from longrein.engines.builtin.cache import Node, TokenCache
from longrein.engines.builtin.sampling import SamplingParams, draw
from longrein.engines.chunks import Sampled
from longrein.models.files import ModelFiles
from longrein.models.lora import LoRAWeights, MultiLoRA
from longrein.models.tree_attention import load_model, tree_mask, tree_unsupported_reason
from longrein.types.errors import LongreinError
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE

PREFILL_TOKENS = 512
"""The most prompt tokens in one step, so that a long prompt holds up other replies only briefly."""


@dataclass(eq=False)
class Job:
    prompt: list[int]
    params: SamplingParams
    alternatives: int
    emit: Callable[[Sampled], None]
    adapter: str | None = None
    salt: str | None = None
    output: list[int] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)
    """The cached nodes of its first tokens."""
    cached_tokens: int = 0
    generator: torch.Generator | None = None
    done: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def token(self, position: int) -> int:
        beyond = position - len(self.prompt)
        return self.prompt[position] if beyond < 0 else self.output[beyond]


class Scheduler:
    """Not thread-safe: one thread makes every call."""

    def __init__(self, folder: Path, cache_tokens: int, seed: int) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # bf16 arithmetic is several times slower than fp32 on most CPUs.
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        self.model = load_model(folder, self.dtype).to(self.device)
        if obstacle := tree_unsupported_reason(self.model):
            raise LongreinError(f'{obstacle}, which the built-in engine needs. Use engine.kind = "sglang".')
        # cuDNN plans its attention anew for each shape, and here each step has another.
        torch.backends.cuda.enable_cudnn_sdp(False)
        files = ModelFiles(folder)
        self.context_length: int = min(files.text_config.get("max_position_embeddings", 2**31), cache_tokens)
        self.vocabulary_size: int = self.model.get_input_embeddings().num_embeddings
        self.version = "default"
        self.jobs: list[Job] = []
        self.adapters: dict[str, dict[str, LoRAWeights]] = {}
        self._adaptable = MultiLoRA(self.model)
        self._eos_ids = files.eos_ids
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._cache = TokenCache(cache_tokens)
        self._generator = torch.Generator().manual_seed(seed)

    @torch.inference_mode()
    def step(self) -> None:
        """Each adapter that is in use gets a pass, so that none waits for another's replies."""
        running = self._admit()
        for adapter in dict.fromkeys(job.adapter for job in running):
            with self._adaptable.wearing({} if adapter is None else self.adapters[adapter]):
                self._pass([job for job in running if job.adapter == adapter])

    def _pass(self, running: list[Job]) -> None:
        rows: dict[Node, int] = {}  # The nodes to compute, each with the index of a job that it belongs to.
        for index, job in enumerate(running):
            self._extend(job, index, rows)
        if not rows:
            return
        ready = [job for job in running if len(job.path) == job.length]
        tips = list(dict.fromkeys(job.path[-1] for job in ready))
        logits = dict(zip(tips, self._forward(running, rows, tips), strict=True))
        for job in ready:
            self._sample(job, logits[job.path[-1]])

    def load(self, folder: Path, version: str, flush: bool) -> None:
        """Takes new weights. `flush` drops every cached key and value."""
        if self.adapters:
            raise LongreinError("This engine holds another run's adapters. Restart it.")
        self.model.load_state_dict(load_model(folder, torch.bfloat16).state_dict())  # As published.
        self.version = version
        if flush:
            for job in self.jobs:
                job.path = []
            self._cache.keep_only([])

    def occupy(self, present: bool) -> None:
        """Gives the GPU's memory up, or takes it again."""
        for job in self.jobs:
            job.path = []
        self._cache.release()
        self.model.to(self.device if present else "cpu")
        torch.cuda.empty_cache()

    def load_adapter(self, name: str, folder: Path) -> None:
        tensors = safetensors.torch.load_file(folder / ADAPTER_FILE)
        tensors = {key: tensor.to(self.device, self.dtype, copy=True) for key, tensor in tensors.items()}
        self.adapters[name] = self._adaptable.adapter_of(ModelFiles(folder).read_json(ADAPTER_CONFIG), tensors)

    def unload_adapter(self, name: str) -> None:
        self.adapters.pop(name, None)

    def checksums(self, names: list[str] | None) -> dict[str, str]:
        return {
            name: hashlib.sha256(tensor.detach().cpu().view(torch.uint8).numpy()).hexdigest()
            for name, tensor in self.model.named_parameters()
            if names is None or name in names
        }

    def _admit(self) -> list[Job]:
        """The oldest jobs that fit in the cache together. The others wait, and are computed again later."""
        self.jobs = [job for job in self.jobs if not job.done]
        room, running = self._cache.capacity, []
        for job in self.jobs:
            room -= job.length
            if room >= 0:
                running.append(job)
            else:
                job.path = []
        if self._cache.free < sum(job.length - len(job.path) for job in running):
            self._cache.keep_only(job.path for job in running)
        return running

    def _extend(self, job: Job, index: int, rows: dict[Node, int]) -> None:
        while len(job.path) < job.length:
            parent = job.path[-1] if job.path else self._cache.roots[job.adapter, job.salt]
            token = job.token(len(job.path))
            last = len(job.path) == job.length - 1
            node = parent.children.get(token)
            if node is None:
                if len(rows) >= PREFILL_TOKENS and not last:
                    return
                node = self._cache.add(parent, token)
                rows[node] = index
            elif last:
                rows.setdefault(node, index)  # Its keys are cached, but its logits are not.
            elif not job.output:
                job.cached_tokens = min(job.cached_tokens + 1, len(job.prompt) - 1)
            job.path.append(node)

    def _forward(self, running: list[Job], rows: dict[Node, int], tips: list[Node]) -> torch.Tensor:
        def tensor(values: Any) -> torch.Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=self.device)

        owners = set(rows.values())
        paths = {index: np.array([node.slot for node in running[index].path]) for index in owners}
        slots = np.unique(np.concatenate(list(paths.values())))
        on_path, key_positions = np.zeros((len(running), len(slots)), bool), np.zeros(len(slots), np.int64)
        for index, path in paths.items():
            columns = np.searchsorted(slots, path)
            on_path[index, columns] = True
            key_positions[columns] = np.arange(len(path))
        queries, keys = tensor([node.position for node in rows]), tensor(key_positions)
        ancestors = torch.from_numpy(on_path[list(rows.values())]).to(self.device) & (keys <= queries[:, None])
        self._cache.select(tensor([node.slot for node in rows]), tensor(slots))
        order = {node: row for row, node in enumerate(rows)}
        logits: torch.Tensor = self.model(
            input_ids=tensor([[node.token for node in rows]]),
            position_ids=queries[None],
            attention_mask=tree_mask(self.model, ancestors, queries, keys, self.dtype),
            cache=self._cache,
            logits_to_keep=tensor([order[node] for node in tips]),
        ).logits
        return logits[0].float().cpu()

    def _sample(self, job: Job, logits: torch.Tensor) -> None:
        if job.generator is None:
            seed = job.params.sampling_seed
            job.generator = self._generator if seed is None else torch.Generator().manual_seed(seed)
        token, logprobs = draw(logits, job.params, job.output, job.generator)
        job.output.append(token)
        top = logprobs.topk(job.alternatives)
        alternatives = list(zip(top.values.tolist(), top.indices.tolist(), strict=True))
        reason = self._finish_reason(job)
        if reason is not None:
            job.done = True
        job.emit(Sampled(token, float(logprobs[token]), alternatives, self.version, reason))

    def _finish_reason(self, job: Job) -> dict[str, Any] | None:
        token = job.output[-1]
        if token in self._eos_ids or token in job.params.stop_token_ids:
            return {"type": "stop", "matched": token}
        for stop in job.params.stop:
            # A token has at least one byte, and one more token keeps a leading space from being stripped.
            recent = job.output[-len(stop.encode()) - 1 :]
            if stop in self._tokenizer.decode(recent, skip_special_tokens=False):
                return {"type": "stop", "matched": stop}
        if len(job.output) >= job.params.max_new_tokens:
            return {"type": "length", "length": len(job.output)}
        return None
