"""Promise 1, checked from outside: stored logprobs against a plain transformers forward pass."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from longrein.diagnostics.version_fit import Logprobs
from longrein.models.files import ModelFiles
from longrein.models.tree_attention import load_model
from longrein.runtime.run_folder import PolicyFolder
from longrein.runtime.temporary import temporary_folder
from longrein.types.turns import Ids, Turn
from longrein.weights.folders import WEIGHTS_FILE, base_of, write_version
from longrein.weights.store import SCHEME, WeightStore


def rescore(
    policy: PolicyFolder, turns: Sequence[tuple[Turn, Ids]], versions: Sequence[set[int]], exact: bool
) -> list[dict[int, Logprobs]]:
    """Score each turn's sampled tokens under the versions that are wanted for it. Each version is built once."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float32 if exact or device == "cpu" else torch.bfloat16
    wanted = defaultdict[tuple[str | None, int], list[int]](list)
    for index, (turn, _) in enumerate(turns):
        for version in versions[index]:
            wanted[turn.policy if turn.policy.startswith(SCHEME) else None, version].append(index)
    own_versions = sorted(version for sampler, version in wanted if sampler is None)
    samplers = sorted({sampler for sampler, _ in wanted if sampler})

    scores: list[dict[int, Logprobs]] = [{} for _ in turns]
    own = ((None, *each) for each in _models(policy, own_versions, dtype)) if own_versions else ()
    for sampler, version, model in itertools.chain(own, _samplers(policy, samplers, dtype)):
        model.to(device)
        for index in wanted[sampler, version]:
            scores[index][version] = _logprobs(model, *turns[index])
        del model
    return scores


def _models(policy: PolicyFolder, versions: list[int], dtype: torch.dtype) -> Iterator[tuple[int, Any]]:
    store = WeightStore.of(policy)
    if not store.numbers():
        yield 0, load_model(ModelFiles.find(policy.record().model, weights=True).folder, dtype)
        return
    with temporary_folder() as scratch:
        folder, replica = scratch / "weights", None
        if adapter := store.adapter():
            model = load_model(base_of(policy, adapter), dtype)
            for version in versions:
                write_version(policy, version, folder)
                model.load_adapter(str(folder), "audited")
                yield version, model
                model.delete_adapter("audited")
            return
        ModelFiles(policy.tokenizer).copy_without_weights(folder)
        for version in versions:
            replica = store.materialize(version, folder / WEIGHTS_FILE, replica)
            yield version, load_model(folder, dtype)


def _samplers(policy: PolicyFolder, paths: list[str], dtype: torch.dtype) -> Iterator[tuple[str | None, int, Any]]:
    """A Tinker server's. The folder of each is a peft adapter, whose one version is 0."""
    stores = [WeightStore(policy.run.weights, path) for path in paths]
    if stores and (adapter := stores[0].adapter()):
        model = load_model(base_of(policy, adapter), dtype)
        for store in stores:
            with warnings.catch_warnings(action="ignore"):  # peft warns of an adapter on a head that is tied.
                model.load_adapter(str(store.folder), "audited")
            yield store.policy, 0, model
            model.delete_adapter("audited")


@torch.inference_mode()
def _logprobs(model: Any, turn: Turn, ids: Ids) -> Logprobs:
    tokens = torch.tensor(ids, dtype=torch.long, device=model.device)
    logits = model(input_ids=tokens[None, :-1], logits_to_keep=len(turn.sampled), use_cache=False).logits[0]
    logprobs = (logits.float() / turn.sampling.scoring_temperature).log_softmax(-1)
    return np.asarray(logprobs.gather(1, tokens[turn.prompt_length :, None])[:, 0].cpu(), np.float64)
