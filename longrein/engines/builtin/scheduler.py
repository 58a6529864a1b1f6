"""Continuous batching: each step runs the next tokens of every request as one tree."""

from collections.abc import Callable, Container
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from longrein.engines.builtin.attention import use_grouped_attention
from longrein.engines.builtin.cache import CachedSequence, CacheNode, TokenCache
from longrein.engines.builtin.drafter import Drafter
from longrein.engines.builtin.patching import PatchTargets
from longrein.engines.builtin.sampling import SamplingParams, draw
from longrein.engines.builtin.state_cache import StateCache
from longrein.engines.builtin.tree_pass import TreePass
from longrein.engines.chunks import SampledToken
from longrein.engines.clients.base import HASHES
from longrein.models.files import ModelFiles
from longrein.models.lora import LoRAWeights, MultiLoRA
from longrein.models.recurrence.layers import recurrent_layers, use_tree_recurrence
from longrein.models.tokenizer import read_tokenizer
from longrein.models.tree_attention import load_model, tree_mask, tree_unsupported_reason
from longrein.runtime.accelerator import (
    Precision,
    claimed_device,
    compute_dtype,
    release_cached_memory,
    use_fastest_fp32_products,
)
from longrein.types.errors import LongreinError
from longrein.types.inputs import ModelInput
from longrein.weights.folders import ADAPTER_CONFIG, ADAPTER_FILE

PREFILL_TOKENS = 512
"""The most prompt tokens in one step, so that a long prompt holds up other replies only briefly."""
CACHED_STATES = 128
"""How many recurrent states of a hybrid model are kept."""
_STATES_PER_JOB = 4
"""The most states that a job with no drafts uses in a step: the one that it goes on from, and `nodes_worth_a_state`."""


class GenerationJob:
    """One reply that is being sampled. `emit` gets each token, on the scheduler's thread."""

    def __init__(
        self,
        *,
        prompt: ModelInput,
        params: SamplingParams,
        emit: Callable[[SampledToken], None],
        alternatives: int = 0,
        adapter: str | None = None,
        cache_salt: str | None = None,
    ) -> None:
        self.prompt_length = len(prompt.text_ids("The built-in engine"))
        self.sequence = CachedSequence(prompt, adapter=adapter, salt=cache_salt)
        self.params = params
        self.emit = emit
        self.alternatives = alternatives
        self.adapter = adapter
        self.output: list[int] = []
        self.cached_tokens = 0
        """How many tokens of the prompt were found in the cache."""
        self.generator: torch.Generator | None = None
        """The job's own source of randomness, if it has a seed."""
        if params.sampling_seed is not None:
            self.generator = torch.Generator().manual_seed(params.sampling_seed)
        self.done = False
        """Whether the reply has ended, or its client has gone."""
        self.proposed_drafts = 0
        self.accepted_drafts = 0

    @property
    def pending_drafts(self) -> int:
        """The number of tokens at the end of the sequence that are only guesses. Between steps there are none."""
        return len(self.sequence) - self.prompt_length - len(self.output)

    @property
    def nodes_to_sample_at(self) -> list[CacheNode]:
        """The nodes of the last real token and of the drafts after it, once the path is whole."""
        return self.sequence.path[-1 - self.pending_drafts :]

    def nodes_worth_a_state(self, computed: Container[CacheNode]) -> list[CacheNode]:
        """Return the nodes on its path after which a hybrid model's state is kept, given those of this pass.

        Another prompt is likely to go on from the last fork. The same prompt goes on from its last token but one, since
        the last is computed again for its logits. This job, or the next turn, goes on from the end of the path,
        or from wherever its drafts turn out to be wrong.
        """
        path = self.sequence.path
        fresh = list(takewhile(computed.__contains__, reversed(path)))
        last_fork = [node for node in fresh if len(node.children) > 1][:1]
        end_of_prompt = [node for node in fresh if node.position == self.prompt_length - 2]
        return [*last_fork, *end_of_prompt, *self.nodes_to_sample_at]


def check_servable(model: Any) -> None:
    """Refuse a model that this engine cannot serve. The model may be on the meta device."""
    reason = tree_unsupported_reason(model)
    if reason:
        raise LongreinError(
            f'The built-in engine cannot serve a {model.config.model_type}. {reason}. Use engine.kind = "sglang".'
        )


class Scheduler:
    """A model, its KV cache and the jobs that it samples. It is not thread-safe: one thread makes every call.

    With `draft_tokens`, it decodes speculatively. The draft head guesses so many tokens of each reply, and the model
    computes them all in one pass. Each token is still drawn from the model's own logits, and a right guess only means
    that the next token's logits are at hand already. So the drafts change how fast a reply comes, and nothing in it.
    """

    def __init__(
        self, folder: Path, cache_tokens: int, seed: int, precision: Precision | None = None, *, draft_tokens: int = 0
    ) -> None:
        self.device = claimed_device()
        self.dtype = compute_dtype(precision, self.device)
        use_fastest_fp32_products(self.device)
        self.model = load_model(folder, self.dtype).to(self.device)
        if self.device.type == "cpu":
            for parameter in self.model.parameters():  # One that needed no cast still maps its file, which may change.
                parameter.data = parameter.data.clone()
        check_servable(self.model)
        use_tree_recurrence(self.model, self.device)
        use_grouped_attention(self.model, self.device)
        # cuDNN plans its attention anew for each shape, and here each step has another.
        torch.backends.cuda.enable_cudnn_sdp(enabled=False)
        files = ModelFiles(folder)
        self.context_length: int = min(files.text_config.get("max_position_embeddings", 2**31), cache_tokens)
        self.vocabulary_size: int = self.model.get_input_embeddings().num_embeddings
        self.version = "default"
        self.jobs: list[GenerationJob] = []
        self.adapters: dict[str, dict[str, LoRAWeights]] = {}
        self._multi_lora = MultiLoRA(self.model)
        self._patch_targets: PatchTargets | None = None
        self._eos_ids = files.eos_ids
        self._tokenizer = read_tokenizer(files)
        self._cache = TokenCache(cache_tokens)
        self._states = StateCache(CACHED_STATES, self.device) if recurrent_layers(self.model) else None
        self._generator = torch.Generator().manual_seed(seed)
        self._draft_tokens = draft_tokens
        self.drafter = Drafter(self.model, folder, self._cache) if draft_tokens else None

    @torch.inference_mode()
    def step(self) -> None:
        """Advance the jobs by one forward pass for each adapter in use, so that none waits for another's replies."""
        jobs_by_adapter: dict[str | None, list[GenerationJob]] = {}
        for job in self._admit():
            jobs_by_adapter.setdefault(job.adapter, []).append(job)
        for adapter, jobs in jobs_by_adapter.items():
            lora_weights = {} if adapter is None else self.adapters[adapter]
            with self._multi_lora.activate(lora_weights):
                self._advance(jobs)

    def load(self, folder: Path, version: str, *, flush_cache: bool) -> None:
        """Take new weights from a model folder."""
        if self.adapters:
            raise LongreinError("This engine holds another run's adapters. Restart it.")
        published = load_model(folder, torch.bfloat16)
        if self.drafter is not None:
            self.drafter.load(folder)
        self.model.load_state_dict(published.state_dict())
        self.begin_version(version, flush_cache=flush_cache)

    def patch(self, folder: Path, patches: list[Path], version: str, *, flush_cache: bool) -> None:
        """Write only the elements that have changed since the weights that it holds. `folder` has the result."""
        if self._patch_targets is None:
            draft_views = {} if self.drafter is None else self.drafter.head.stored_tensors()
            self._patch_targets = PatchTargets(self.model, folder, draft_views)
        self._patch_targets.apply(patches)
        self.begin_version(version, flush_cache=flush_cache)

    def offload(self) -> None:
        """Give up the GPU's memory."""
        self._forget_paths()
        self._cache.release()
        self._patch_targets = None
        self.model.to("cpu")
        if self.drafter is not None:
            self.drafter.offload()
        release_cached_memory(self.device)

    def onload(self) -> None:
        """Move the model back to the GPU."""
        self._patch_targets = None
        self.model.to(self.device)
        if self.drafter is not None:
            self.drafter.head.to(self.device)

    def load_adapter(self, name: str, folder: Path) -> None:
        """Read a peft folder, and keep it as the adapter of this name."""
        stored = safetensors.torch.load_file(folder / ADAPTER_FILE)
        tensors = {key: tensor.to(self.device, self.dtype, copy=True) for key, tensor in stored.items()}
        self.adapters[name] = self._multi_lora.adapter_of(ModelFiles(folder).read_json(ADAPTER_CONFIG), tensors)

    def unload_adapter(self, name: str) -> None:
        """Forget an adapter, which no job may be using."""
        self.adapters.pop(name, None)

    def checksums(self, names: list[str] | None, algorithm: str = "sha256") -> dict[str, str]:
        """Hash each of the named parameters, or of all."""
        parameters = self.model.named_parameters()
        return {name: _hash(tensor, algorithm) for name, tensor in parameters if names is None or name in names}

    def draft_checksums(self, algorithm: str = "sha256") -> dict[str, str]:
        """Hash each of the draft head's tensors, if it is in use, under its name in the files."""
        tensors = {} if self.drafter is None else self.drafter.head.stored_tensors()
        return {name: _hash(tensor, algorithm) for name, tensor in tensors.items()}

    def begin_version(self, version: str, *, flush_cache: bool) -> None:
        """Call the weights that the model now holds `version`."""
        self.version = version
        if flush_cache:
            self._forget_paths()
            self._cache.keep_only([])

    def _forget_paths(self) -> None:
        for job in self.jobs:
            job.sequence.path = []
        if self._states is not None:
            self._states.release()

    def _admit(self) -> list[GenerationJob]:
        """Choose the oldest jobs that fit in the cache together. The others wait, and are computed again later."""
        self.jobs = [job for job in self.jobs if not job.done]
        room = self._cache.capacity
        most_jobs = len(self.jobs)
        if self._states is not None:
            most_jobs = self._states.capacity // (_STATES_PER_JOB + self._draft_tokens)
        admitted: list[GenerationJob] = []
        for job in self.jobs:
            room -= len(job.sequence) + self._draft_count(job)
            if room >= 0 and len(admitted) < most_jobs:
                admitted.append(job)
            else:
                job.sequence.path = []
        if self._cache.free < sum(job.sequence.uncached + self._draft_count(job) for job in admitted):
            self._cache.keep_only(job.sequence for job in admitted)
        return admitted

    def _draft_count(self, job: GenerationJob) -> int:
        """Return how many tokens to guess for a job. The last token that its reply may have needs no guess."""
        return min(self._draft_tokens, job.params.max_new_tokens - len(job.output) - 1)

    def _advance(self, jobs: list[GenerationJob]) -> None:
        """Run one forward pass, and sample for each job whose whole sequence is then cached."""
        to_compute: dict[CacheNode, CachedSequence] = {}  # Each node has a sequence whose path it is on.
        for job in jobs:
            self._skip_cached(job, to_compute)
            for node in self._extend_path(job, budget=PREFILL_TOKENS - len(to_compute)):
                to_compute.setdefault(node, job.sequence)
        if not to_compute:
            return
        ready = [job for job in jobs if not job.sequence.uncached]
        if self.drafter is not None:
            decoding = [job for job in ready if job.output and job.sequence.path[-2] not in to_compute]
            to_compute |= self.drafter.propose({job.sequence: self._draft_count(job) for job in decoding})

        sampled_nodes = list(dict.fromkeys(node for job in ready for node in job.nodes_to_sample_at))
        tree = TreePass(to_compute, self.device)
        logits = dict(zip(sampled_nodes, self._forward(jobs, tree, sampled_nodes), strict=True))
        for job in ready:
            self._sample_along_drafts(job, logits)
        if self._states is not None:
            self._states.drop(set(sampled_nodes) - {node for job in jobs for node in job.sequence.path[-1:]})

    def _skip_cached(self, job: GenerationJob, to_compute: Container[CacheNode]) -> None:
        """Move the end of the job's path to the last node from which the next pass can go on.

        That is never the sequence's last token, whose keys and values may be cached, but whose logits are not.
        """
        sequence = job.sequence
        length_before = len(sequence.path)
        while sequence.uncached > 1 and (node := self._cache.find_next(sequence)):
            sequence.path.append(node)
        if self._states is not None:
            while sequence.path and sequence.path[-1] not in self._states and sequence.path[-1] not in to_compute:
                sequence.path.pop()
        if not job.output:
            skipped = max(len(sequence.path) - length_before, 0)
            job.cached_tokens = min(job.cached_tokens + skipped, job.prompt_length - 1)

    def _extend_path(self, job: GenerationJob, budget: int) -> list[CacheNode]:
        """Lengthen the job's path by nodes that the next pass must compute, and return them.

        There are at most `budget` of those, not counting the sequence's last token.
        """
        sequence = job.sequence
        to_compute: list[CacheNode] = []
        while sequence.uncached == 1 or (sequence.uncached and len(to_compute) < budget):
            to_compute.append(self._cache.extend(sequence))
        return to_compute

    def _forward(self, jobs: list[GenerationJob], tree: TreePass, sampled_nodes: list[CacheNode]) -> torch.Tensor:
        """Compute the nodes, each attending to its ancestors. Returns the logits at `sampled_nodes`."""
        self._cache.select(write_slots=tree.write_slots, read_slots=tree.read_slots)
        hybrid_inputs = {}
        if self._states is not None:
            _select_states(self._states, jobs, tree)
            hybrid_inputs["recurrence"] = self._states
        rows = torch.tensor([tree.rows[node] for node in sampled_nodes], dtype=torch.long, device=self.device)
        outputs = []
        with self.model.base_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            logits: torch.Tensor = self.model(
                input_ids=tree.tokens[None],
                position_ids=tree.positions[None],
                attention_mask=tree_mask(self.model, tree.ancestors, tree.positions, tree.key_positions, self.dtype),
                cache=self._cache,
                logits_to_keep=rows,
                **hybrid_inputs,
            ).logits
        if self.drafter is not None:
            self.drafter.follow(tree, outputs[0].last_hidden_state[0])
        return logits[0].float().cpu()

    def _sample_along_drafts(self, job: GenerationJob, logits: dict[CacheNode, torch.Tensor]) -> None:
        """Sample one token, and one more for as long as each is the token that was guessed."""
        nodes = job.nodes_to_sample_at
        job.proposed_drafts += job.pending_drafts
        job.sequence.truncate(len(job.sequence) - job.pending_drafts)
        generator = self._generator if job.generator is None else job.generator
        for node, draft in zip_longest(nodes, nodes[1:]):
            token, logprobs = draw(logits[node], job.params, job.output, generator)
            was_guessed = draft is not None and token == draft.token
            if was_guessed:
                job.accepted_drafts += 1
            self._emit(job, token, logprobs)
            if job.done or not was_guessed:
                return
            job.sequence.path.append(draft)

    def _emit(self, job: GenerationJob, token: int, logprobs: torch.Tensor) -> None:
        job.output.append(token)
        job.sequence.append(token)
        likeliest = logprobs.topk(job.alternatives)
        finish_reason = self._finish_reason(job)
        if finish_reason is not None:
            job.done = True
        job.emit(
            SampledToken(
                token=token,
                logprob=float(logprobs[token]),
                alternatives=list(zip(likeliest.values.tolist(), likeliest.indices.tolist(), strict=True)),
                version=self.version,
                finish_reason=finish_reason,
                proposed_drafts=job.proposed_drafts,
                accepted_drafts=job.accepted_drafts,
            )
        )

    def _finish_reason(self, job: GenerationJob) -> dict[str, Any] | None:
        """Say, in SGLang's form, why the reply ends with its last token. Returns None if it goes on."""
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


def _hash(tensor: torch.Tensor, algorithm: str) -> str:
    return str(HASHES[algorithm](tensor.detach().cpu().view(torch.uint8).numpy().data).hexdigest())


def _select_states(states: StateCache, jobs: list[GenerationJob], tree: TreePass) -> None:
    """Tell a hybrid model's cache which states the next pass goes on from, and which to keep after it."""
    keep = [node for job in jobs for node in job.nodes_worth_a_state(tree.rows)]
    # A state for each sampled token would soon push out all the others.
    passed = [job.sequence.path[-2 - job.pending_drafts] for job in jobs if job.output and not job.sequence.uncached]
    states.select(tree.parents, keep=keep, drop=passed)
