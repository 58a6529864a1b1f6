"""A draft head learns the policy's distribution on the tree, in any layout, and the policy never notices."""

import functools
import json
import re
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from longrein.orchestrator.trainable import fetch_trainable
from longrein.trainer.config import TrainerConfig
from longrein.types.errors import LongreinError
from longrein.weights.local_checkpoint import LocalCheckpoint
from longrein.weights.store import WeightStore
from tests.support.drafts import WITH_HEAD, ReferenceHead
from tests.support.engines import read_weights
from tests.trainer import draft_trials, published
from tests.trainer.episodes import Call
from tests.trainer.families import TRAINED
from tests.trainer.ranks import on_ranks_by_name, slow_unless

WRITERS = {name: TRAINED[name].write for name in WITH_HEAD}
WRITERS["Qwen3.5 tied"] = functools.partial(published.qwen3_5, tied=True)
MEGATRON = {"backend": "megatron", "ranks": 2}
LAYOUTS = {
    "one rank": ({}, ["GLM-4.5"]),
    "fsdp": ({"ranks": 2}, list(WRITERS)),
    "fsdp tensor": ({"ranks": 4, "tensor_parallel": 2}, ["GLM-4.5", "GLM-5"]),
    "fsdp context and experts": (
        {"ranks": 2, "context_parallel": 2, "expert_parallel": 2, "activation_checkpointing": True},
        ["GLM-4.5", "Qwen3.5 MoE"],
    ),
    "megatron pipeline and tensor": (
        MEGATRON | {"ranks": 4, "pipeline_parallel": 2, "tensor_parallel": 2, "expert_parallel": 2},
        ["GLM-4.5", "GLM-5", "Qwen3.6 MoE"],
    ),
    "megatron pipeline": (MEGATRON | {"pipeline_parallel": 2}, ["Qwen3.5 tied", "DeepSeek-V3"]),
    "megatron context": (MEGATRON | {"context_parallel": 2}, ["DeepSeek-V3.2", "Qwen3.5 MoE"]),
}
every_case = pytest.mark.parametrize(
    ("layout", "family"),
    [slow_unless(layout == "one rank", layout, family) for layout in LAYOUTS for family in LAYOUTS[layout][1]],
)
STEM = list(range(3, 25))
GROUPS = [
    [
        ([Call(STEM, [30, 31, 32, 33]), Call([*STEM, 30, 31, 32, 33, 40], [41, 42])], 1.0),
        ([Call(STEM, [30, 31, 50, 51, 52], temperature=0.7)], 0.0),  # It leaves the first in the middle of a reply.
        ([Call(STEM, [30, 31, 32, 33])], 0.0),
        ([Call(STEM[:9], list(range(60, 100)))], 1.0),
    ],
    [([Call([7], list(range(100, 150)))], 1.0), ([Call([7], [8])], 0.0), ([Call([9, 9], [9, 9])], 0.0)],
]
HEAD = re.compile(r"mtp\.|model\.layers\.3\.")
REFERENCE_NAMES = {
    r"^layers\.0\.": "mtp_block.",
    "^embedding_norm": "enorm",
    "^hidden_norm": "hnorm",
    "^projection": "eh_proj",
    "^norm": "post_norm",
}


@pytest.fixture(scope="module")
def trial(tmp_path_factory, request):
    """Return a function that gives a case's results. All the selected cases of a layout run in one group of ranks."""
    selected = defaultdict(set)
    for item in request.session.items:
        if item.module is request.module and "layout" in item.fixturenames:
            selected[item.callspec.params["layout"]].add(item.callspec.params["family"])

    @functools.cache
    def model_of(family):
        return WRITERS[family](tmp_path_factory.mktemp("model"))

    @functools.cache
    def run(layout):
        folders = {family: tmp_path_factory.mktemp("run") for family in sorted(selected[layout] or ["GLM-4.5"])}
        cases = {name: (draft_trials.with_and_without, model_of(name), GROUPS, folders[name]) for name in folders}
        if layout == "one rank":
            cases["agreements"] = (draft_trials.agreements, model_of("GLM-4.5"))
        return folders, on_ranks_by_name(LAYOUTS[layout][0], cases)

    def result(layout, family):
        folders, results = run(layout)
        return SimpleNamespace(model=model_of(family), folder=folders[family], all=results, of=results[family])

    return result


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not np.array_equal(ours[name], theirs[name])] == []


def without_head(tensors):
    return {name: bits for name, bits in tensors.items() if not HEAD.match(name)}


@every_case
def test_the_policys_updates_are_the_same_bit_for_bit(trial, layout, family):
    result = trial(layout, family).of
    assert result["norms"] == result["plain norms"]
    assert min(result["norms"]) > draft_trials.SETTINGS["max_grad_norm"]
    assert_same_bits(without_head(result["last"]), without_head(result["plain"]))
    assert not np.array_equal(*(next(iter(without_head(result[key]).values())) for key in ("first", "last")))


@every_case
def test_the_loss_and_its_gradient_are_those_of_transformers_head_on_one_call_at_a_time(trial, layout, family):
    case = trial(layout, family)
    reference = ReferenceHead(case.model)
    calls = [call for group in GROUPS for calls, _ in group for call in calls]
    losses = []
    agreements = []
    for call in calls:
        ids = call.prompt + call.sampled[:-1]
        if len(ids) == 1:
            continue
        states = reference.model_states(ids)
        first = max(len(call.prompt) - 1, 1)  # A head needs a token before the one that it predicts from.
        policy = (reference.model.lm_head(states[first:]) / call.temperature).softmax(1)
        logits = reference.model.lm_head(reference.head_states(ids, states[:-1])[first - 1 :]) / call.temperature
        losses.append(torch.nn.functional.cross_entropy(logits, policy, reduction="none"))
        agreements.append(policy.gather(1, logits.argmax(1, keepdim=True)))
    (torch.cat(losses).sum() / sum(len(call.sampled) for call in calls)).backward()

    output = case.of["output"]
    assert output.aux_losses["draft"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
    assert output.draft_agreement == pytest.approx(torch.cat(agreements).mean().item(), rel=1e-3)
    parameters = reference.mtp.layers[0].named_parameters()
    expected = {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
    ours = published.renamed(torch.load(case.folder / "gradient"), REFERENCE_NAMES)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


@every_case
def test_the_head_is_published_as_the_checkpoint_has_it_and_moves(trial, layout, family):
    case = trial(layout, family)
    stored = {name: tensor for name, tensor in read_weights(case.model).items() if HEAD.match(name)}
    first = {name: bits for name, bits in case.of["first"].items() if HEAD.match(name)}
    assert_same_bits(
        first,
        {
            name: tensor.view(-1).view(torch.uint8).numpy().view(f"<u{tensor.itemsize}")
            for name, tensor in stored.items()
        },
    )

    last = case.of["last"]
    unmoved = [name for name in first if np.array_equal(first[name], last[name])]
    # Routers' biases and indexers get no gradient, nor does an expert that no token chose.
    assert [name for name in unmoved if not re.search(r"correction_bias|indexer|\.experts\.\d", name)] == []
    assert len(unmoved) < len(first) / 2
    if "model.layers.3.embed_tokens.weight" in stored:
        assert np.array_equal(last["model.layers.3.embed_tokens.weight"], last["model.embed_tokens.weight"])
        assert np.array_equal(last["model.layers.3.shared_head.head.weight"], last["lm_head.weight"])


@every_case
def test_a_delta_from_the_ranks_shards_carries_the_head(trial, layout, family, tmp_path):
    case = trial(layout, family)
    WeightStore(case.folder / "weights").materialize(1, tmp_path / "model.safetensors")
    replica = LocalCheckpoint(tmp_path / "model.safetensors")
    head = {name: bits for name, bits in case.of["middle"].items() if HEAD.match(name) and bits.itemsize == 2}
    assert_same_bits({name: replica.bits(name) for name in head}, head)


@every_case
def test_a_resumed_head_takes_the_same_next_step(trial, layout, family):
    result = trial(layout, family).of
    assert_same_bits(result["loaded"], result["middle"])
    assert_same_bits(result["resumed"], result["last"])


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "family"), [("megatron pipeline and tensor", "GLM-4.5")])
def test_one_rank_reads_the_head_that_a_pipelines_last_stage_saved(trial, layout, family, tmp_path):
    case = trial(layout, family)
    cases = {"load": (draft_trials.with_and_without, case.model, GROUPS, tmp_path, case.folder / "checkpoint")}
    assert_same_bits(on_ranks_by_name({"backend": "megatron"}, cases)["load"]["loaded"], case.of["middle"])


def test_the_heads_agreement_rises_on_tokens_that_it_has_not_seen(trial):
    agreements = trial("one rank", "GLM-4.5").all["agreements"]
    print([round(agreement, 3) for agreement in agreements])
    assert fmean(agreements[-5:]) > 10 * agreements[0] > 0


def without_mtp_tensors(folder):
    weights = read_weights(published.qwen3_6(folder))
    safetensors.torch.save_file(without_head(weights), folder / "model.safetensors")
    return folder


def with_three_mtp_layers(folder):
    config = published.glm4_5(folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 3}))
    return folder


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (published.llama, "it is a llama, and only those of DeepSeek-V3"),
        (without_mtp_tensors, r"its files have no tensors named mtp\.\*"),
        (with_three_mtp_layers, "its config.json gives it 3 MTP layers"),
    ],
)
def test_a_model_with_no_head_to_train_is_refused_before_any_rank_starts(tmp_path, write, reason):
    with pytest.raises(LongreinError, match=f"{reason}.* remove trainer.draft_head"):
        fetch_trainable(str(write(tmp_path)), TrainerConfig(draft_head=True))


@pytest.mark.parametrize(
    ("table", "message"),
    [({"draft_head": True, "lora": {}}, "cannot go with lora"), ({"draft_learning_rate": 1e-4}, "has no effect")],
)
def test_settings_that_could_have_no_effect_are_refused(table, message):
    with pytest.raises(ValueError, match=message):
        TrainerConfig.model_validate(table)
