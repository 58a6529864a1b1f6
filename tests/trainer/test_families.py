"""Each cell of the table of families, on a tiny model in the published layout. `--write-docs` renews the table.

Publishing is in test_published_layouts.py, and more of Megatron's layouts are in test_megatron_families.py.
"""

import dataclasses
import functools
import re

import numpy as np
import pytest
import torch

from longrein.engines.builtin.sampling import SamplingParams
from longrein.engines.builtin.scheduler import GenerationJob, Scheduler
from longrein.models.adapters.base import model_adapter_for
from longrein.models.files import ModelFiles
from longrein.models.tree_attention import load_model
from longrein.trainer.backends.torch_common.routing import MixtureShape, Routing, RoutingReplay, RoutingTally
from longrein.trainer.config import TrainerConfig
from longrein.types.errors import LongreinError
from longrein.types.inputs import ModelInput
from longrein.types.turns import as_ids
from tests.support.commands import REPOSITORY, assert_page_has
from tests.support.models import reference_logprobs, reference_model
from tests.trainer import families, ranks, trials
from tests.trainer.episodes import random_groups
from tests.trainer.families import FAMILIES, TRAINED
from tests.trainer.ranks import on_ranks_by_name, slow_unless
from tests.trainer.test_gradients import ONE_TREE, call_by_call, error, sampled_by
from tests.trainer.test_megatron import PLAIN
from tests.trainer.test_megatron_families import with_stacked_experts

MARKER = "<!-- This table is generated: pytest tests/trainer/test_families.py -k manual --write-docs -->\n"
LAYOUTS = {
    "two ranks": {"ranks": 2, "activation_checkpointing": True},
    "tensor": {"ranks": 2, "tensor_parallel": 2},
    "expert": {"ranks": 2, "expert_parallel": 2, "activation_checkpointing": True},
}
MIXTURES = [name for name, family in TRAINED.items() if family.has_experts]
ON_MEGATRON = [name for name, family in FAMILIES.items() if family.megatron]
CASES = [(layout, name) for layout in ("two ranks", "tensor") for name in TRAINED]
CASES += [("expert", name) for name in MIXTURES]
REPLAY_CASES = [(layout, name) for layout in ("tensor", "expert") for name in ("Gemma 4 MoE replay", "Llama 4 replay")]
DEFAULT_CASES = [("expert", name) for name in ("Llama 4", "Kimi K2.5", "gpt-oss", "Gemma 4 MoE replay")]
PARTS = {
    families.EXPERTS: r"\.experts\.",
    families.ATTENTION: r"\.o_proj\.",
    families.MLPS: r"\.down_proj\.weight",
}
"""The pattern of a tensor that is split if that part of a layer is."""


def for_cases(cases):
    return pytest.mark.parametrize(("layout", "name"), [slow_unless(case in DEFAULT_CASES, *case) for case in cases])


def recorded_experts(tokens, layer, count):
    """Choose `count` of four experts for each token, with no regard to the router."""
    return (tokens[:, None] + layer + torch.arange(count)) % 4


def with_recorded_experts(groups, layers, count):
    def routed(call):
        tokens = torch.tensor(call.prompt + call.sampled[:-1])
        routes = torch.cat([recorded_experts(tokens, layer, count) for layer in range(layers)], 1)
        return dataclasses.replace(call, routes=routes.short().numpy())

    return [[(list(map(routed, calls)), reward) for calls, reward in group] for group in groups]


def replaying_model(folder):
    """Load Gemma 4 or Llama 4 in plain transformers, with the routers' results rewritten for the recorded experts."""
    model = reference_model(folder)
    inputs = []
    model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))

    def gemma4_results(layer, router, _, results):
        chosen = recorded_experts(inputs[-1], layer, 2)
        weights = results[0].gather(1, chosen)
        return results[0], weights / weights.sum(1, keepdim=True) * router.per_expert_scale[chosen], chosen

    def llama4_results(layer, _, __, results):
        is_chosen = torch.nn.functional.one_hot(recorded_experts(inputs[-1], layer, 1)[:, 0], 4)
        return results[1].sigmoid() * is_chosen, results[1]

    rewrite = gemma4_results if model.config.model_type == "gemma4" else llama4_results
    for name, module in model.named_modules():
        if layer := re.search(r"(\d+)(\.feed_forward)?\.router$", name):
            module.register_forward_hook(functools.partial(rewrite, int(layer[1])))
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: FAMILIES[name].write(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def cases(folders):
    """Gives a case's folder, its keys of [trainer], episodes that branch, and their gradient in plain transformers."""

    @functools.cache
    def case(name):
        folder = folders(name.removesuffix(" replay"))
        groups = sampled_by(folder, random_groups(0, sizes=(3,)))
        table = {"micro_batch_tokens": 100}
        if not name.endswith(" replay"):
            return folder, table, groups, call_by_call(folder, groups)
        groups = with_recorded_experts(groups, *{"Gemma 4 MoE replay": (2, 2), "Llama 4 replay": (4, 1)}[name])
        return folder, table | {"experts": {"replay": True}}, groups, call_by_call(folder, groups, load=replaying_model)

    return case


@pytest.fixture(scope="module")
def results(cases, request):
    """Gives a case's result. All of a layout's cases that this session selected run together, once."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if item.module is request.module and "results" in item.fixturenames
    ]

    @functools.cache
    def run(layout):
        names = dict.fromkeys(case["name"] for case in selected if case["layout"] == layout)
        return on_ranks_by_name(LAYOUTS[layout], {name: (ranks.gradients, *cases(name)[:3]) for name in names})

    return lambda layout, name: run(layout)[name]


@for_cases(CASES)
def test_the_gradient_is_that_of_plain_transformers(cases, results, layout, name):
    result = results(layout, name)
    assert error(*result["gradients"], cases(name)[3]) < 1e-4
    assert (families.SEQUENCE if result["no tree"] else families.TREE) == FAMILIES[name].fsdp


@for_cases(CASES)
def test_the_parts_that_the_table_names_are_split(results, layout, name):
    split_names = " ".join(results(layout, name)["split"])
    split_parts = {part for part, pattern in PARTS.items() if re.search(pattern, split_names)}
    expected = {"two ranks": (), "tensor": FAMILIES[name].tensor_parallel, "expert": (families.EXPERTS,)}
    assert split_parts == set(expected[layout])


@for_cases(REPLAY_CASES)
def test_replay_gives_the_gradient_through_the_recorded_experts(cases, results, layout, name):
    result = results(layout, name)
    replayed = cases(name)[3]
    assert error(*result["gradients"], replayed) < 1e-4
    assert error(cases(name.removesuffix(" replay"))[3], replayed) > 0.1


@pytest.mark.parametrize("name", [slow_unless(name == "Nemotron 3", name) for name in MIXTURES])
@torch.no_grad()
def test_under_replay_every_layers_experts_are_given_the_recorded_choices(folders, name):
    family = model_adapter_for(load_model(folders(name), torch.float32))
    given = []
    for experts in family.experts():
        experts.register_forward_pre_hook(lambda _, arguments: given.append(arguments[1]))
    tokens = torch.arange(20, 40)
    family.model(tokens[None], use_cache=False)
    chosen_count = given[0].shape[1]
    given.clear()

    routers = family.routers()
    shape = MixtureShape(layers=routers[-1].layer + 1, experts=routers[0].expert_count)
    recorded = torch.stack([recorded_experts(tokens, layer, chosen_count) for layer in range(shape.layers)], 1)
    tally = RoutingTally(shape, tokens.device, copies=1)
    for router in routers:
        RoutingReplay(router).routing = Routing(tally=tally, target_counts=torch.ones(20), recorded_experts=recorded)
    family.model(tokens[None], use_cache=False)
    assert [chosen.tolist() for chosen in given] == [recorded[:, router.layer].tolist() for router in routers]


@pytest.mark.parametrize("name", [slow_unless(name == "Kimi K2.5", name) for name in FAMILIES])
def test_the_built_in_engine_samples_as_plain_transformers_or_refuses(folders, name):
    folder = folders(name)
    if not FAMILIES[name].engine:
        with pytest.raises(LongreinError, match=r"built-in engine|no class that makes a language model"):
            Scheduler(folder, 200, 0)
        return
    scheduler = Scheduler(folder, 200, 0)
    prompts = [[*range(20, 40), *ending] for ending in ([5, 6, 7], [8])]
    replies = [[] for _ in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        params = SamplingParams(max_new_tokens=6)
        scheduler.jobs.append(GenerationJob(prompt=ModelInput(as_ids(prompt)), params=params, emit=reply.append))
    while scheduler.jobs:
        scheduler.step()
    model = reference_model(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = reference_logprobs(model, prompt + [sampled.token for sampled in reply], len(prompt))
        assert reply
        np.testing.assert_allclose([sampled.logprob for sampled in reply], expected.detach(), atol=1e-4)


@pytest.fixture(scope="module")
def steps_by_backend(folders, tmp_path_factory):
    """Take a step with each of Megatron's families on two pipeline stages, and on one FSDP rank."""
    groups = {name: sampled_by(folders(name), random_groups(0, sizes=(3,))) for name in ON_MEGATRON}
    table = PLAIN | {"micro_batch_tokens": ONE_TREE}
    steps = {}
    for backend, layout in {
        "fsdp": {},
        "megatron": {"backend": "megatron", "ranks": 2, "pipeline_parallel": 2},
    }.items():
        cases = {}
        for name in ON_MEGATRON:
            TrainerConfig(**layout).check_layout(ModelFiles(folders(name)).text_config)
            cases[name] = (
                trials.one_published_step,
                folders(name),
                table,
                groups[name],
                tmp_path_factory.mktemp("run"),
            )
        steps[backend] = on_ranks_by_name(layout, cases)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_MEGATRON)
def test_megatron_computes_a_tree_and_gives_the_gradient_of_fsdp(steps_by_backend, name):
    ours = steps_by_backend["megatron"][name]
    theirs = steps_by_backend["fsdp"][name]
    assert ours["output"].computed_tokens == ours["output"].tree_tokens
    assert error(with_stacked_experts(ours["gradient"]), with_stacked_experts(theirs["gradient"])) < 1e-4


@pytest.mark.parametrize("name", [slow_unless(name == "Gemma 3", name) for name in FAMILIES if name not in ON_MEGATRON])
def test_megatron_refuses_the_other_families_by_their_configs(folders, name):
    model_config = ModelFiles(folders(name)).text_config
    with pytest.raises(LongreinError, match=f"Megatron cannot train a model of type {model_config['model_type']}"):
        TrainerConfig(backend="megatron").check_layout(model_config)


def test_the_manual_has_the_table(request):
    assert_page_has(REPOSITORY / "docs/reference/models.md", MARKER, families.table_lines(), request)
