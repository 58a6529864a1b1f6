"""Scoring stored turns again with a plain transformers forward pass, which shares no code with the trainer."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from longrein.diagnostics.version_fit import Logprobs
from longrein.models.files import ModelFiles
from longrein.models.tree_attention import load_model
from longrein.runtime.accelerator import default_device
from longrein.runtime.run_folder import PolicyFolder
from longrein.runtime.temporary import temporary_folder
from longrein.types.turns import Ids, Turn
from longrein.weights.folders import WEIGHTS_FILE, base_of, write_version
from longrein.weights.store import SCHEME, WeightStore

_ADAPTER_NAME = "audited"


def rescore(
    policy: PolicyFolder, turns: Sequence[tuple[Turn, Ids]], versions: Sequence[set[int]], *, fp32: bool
) -> list[dict[int, Logprobs]]:
    """Score each turn's sampled tokens under the versions that are wanted for it. Each version is built once.

    Unless `fp32` is set, a GPU computes in bf16.
    """
    device = default_device()
    dtype = torch.float32 if fp32 or device.type == "cpu" else torch.bfloat16
    turns_by_version: defaultdict[int, list[int]] = defaultdict(list)
    turns_by_sampler: defaultdict[str, list[int]] = defaultdict(list)
    for index, (turn, _) in enumerate(turns):
        for version in versions[index]:
            if turn.policy.startswith(SCHEME):
                turns_by_sampler[turn.policy].append(index)
            else:
                turns_by_version[version].append(index)

    scores: list[dict[int, Logprobs]] = [{} for _ in turns]

    def score(model: Any, version: int, indices: list[int]) -> None:
        model.to(device)
        for index in indices:
            turn, ids = turns[index]
            scores[index][version] = _logprobs(model, turn, ids)

    for version, model in _version_models(policy, sorted(turns_by_version), dtype):
        score(model, version, turns_by_version[version])
        del model  # The next one is loaded before this name is bound again.
    for path, model in _tinker_models(policy, sorted(turns_by_sampler), dtype):
        score(model, 0, turns_by_sampler[path])
    return scores


def _version_models(policy: PolicyFolder, versions: list[int], dtype: torch.dtype) -> Iterator[tuple[int, Any]]:
    """Yield each of the policy's versions as a transformers model, which is valid until the next is asked for."""
    if not versions:
        return
    store = WeightStore.of(policy)
    if not store.numbers():  # The run trained nothing, so its only version is the model that it was given.
        yield 0, load_model(ModelFiles.find(policy.record().model, weights=True).folder, dtype)
        return
    adapter = store.adapter()
    with temporary_folder() as scratch:
        folder = scratch / "weights"
        if adapter is not None:
            model = load_model(base_of(policy, adapter), dtype)
            for version in versions:
                write_version(policy, version, folder)
                model.load_adapter(str(folder), _ADAPTER_NAME)
                yield version, model
                model.delete_adapter(_ADAPTER_NAME)
        else:
            ModelFiles(policy.tokenizer).copy_without_weights(folder)
            checkpoint = None
            for version in versions:
                checkpoint = store.materialize(version, folder / WEIGHTS_FILE, checkpoint)
                yield version, load_model(folder, dtype)


def _tinker_models(policy: PolicyFolder, paths: list[str], dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    """Yield the model of each `tinker://` path. Its folder is a peft adapter, whose one version is 0."""
    if not paths:
        return
    adapter = WeightStore(policy.run.weights, paths[0]).adapter()
    if adapter is None:
        return
    model = load_model(base_of(policy, adapter), dtype)
    for path in paths:
        with warnings.catch_warnings(action="ignore"):  # peft warns of an adapter on a head that is tied.
            model.load_adapter(str(WeightStore(policy.run.weights, path).folder), _ADAPTER_NAME)
        yield path, model
        model.delete_adapter(_ADAPTER_NAME)


@torch.inference_mode()
def _logprobs(model: Any, turn: Turn, ids: Ids) -> Logprobs:
    tokens = torch.tensor(ids, dtype=torch.long, device=model.device)
    logits = model(input_ids=tokens[None, :-1], logits_to_keep=len(turn.sampled), use_cache=False).logits[0]
    logprobs = (logits.float() / turn.sampling.scoring_temperature).log_softmax(-1)
    sampled = tokens[turn.prompt_length :]
    return np.asarray(logprobs.gather(1, sampled[:, None])[:, 0].cpu(), np.float64)
