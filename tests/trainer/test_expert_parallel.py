"""Promise 7 for FSDP's expert parallelism, together with each other way to divide the ranks."""

import functools

import pytest

from tests.support.models import write_model
from tests.trainer import ranks
from tests.trainer.episodes import Call, random_groups
from tests.trainer.ranks import on_ranks_by_name
from tests.trainer.test_gradients import call_by_call, error, flat, peft_gradient, sampled_by

pytestmark = pytest.mark.slow
LAYOUTS = {
    "one rank": {},
    "sharded": {"ranks": 4, "expert_parallel": 2, "context_parallel": 2, "activation_checkpointing": True},
    "tensor": {"ranks": 4, "expert_parallel": 4, "tensor_parallel": 2},
}
SPREAD = ["sharded", "tensor"]
ONE_TOKEN = [[([Call([5], [6])], 1.0), ([Call([5], [7])], 0.0)]]
"""A step in which most ranks have no target, and some ranks' experts get no token."""
EXPERT_COUNTS = {"sharded": 6, "tensor": 4}
"""In the first, each pair of ranks has three experts to shard."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives the folder and the episodes of a model with this many experts."""

    @functools.cache
    def model(count):
        sizes = {"num_experts": count, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
        folder = write_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **sizes)
        return folder, sampled_by(folder, random_groups(0, sizes=(3, 2)))

    return model


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved")
    by_layout = {}
    on_one_rank = {}
    for layout in SPREAD:
        folder, groups = models(EXPERT_COUNTS[layout])
        tokens = {"micro_batch_tokens": 100}
        two_steps = (ranks.steps, folder, {"learning_rate": 1e-3}, groups)
        balanced = (ranks.gradients, folder, tokens | {"experts": {"balance": 0.5}}, groups)
        cases = {
            "plain": (ranks.gradients, folder, tokens, groups),
            "one token": (ranks.gradients, folder, {}, sampled_by(folder, ONE_TOKEN, noise=0)),
            "balanced": balanced,
            "adapter": (ranks.own_adapter, folder, groups),
            "saves": (*two_steps, None, saved / layout),
            "loads": (*two_steps, saved / layout),
        }
        by_layout[layout] = on_ranks_by_name(LAYOUTS[layout], cases)
        on_one_rank |= {(layout, name): cases[name] for name in ("balanced", "loads")}
    return by_layout | {"one rank": on_ranks_by_name(LAYOUTS["one rank"], on_one_rank)}


@pytest.mark.parametrize("layout", SPREAD)
def test_the_gradient_is_that_of_plain_transformers(models, results, layout):
    folder, groups = models(EXPERT_COUNTS[layout])
    assert error(*results[layout]["plain"]["gradients"], call_by_call(folder, groups)) < 1e-4


@pytest.mark.parametrize("layout", SPREAD)
def test_a_rank_whose_experts_get_no_token_keeps_in_step(models, results, layout):
    folder, _ = models(EXPERT_COUNTS[layout])
    expected = call_by_call(folder, sampled_by(folder, ONE_TOKEN, noise=0))
    assert error(*results[layout]["one token"]["gradients"], expected) < 1e-4


@pytest.mark.parametrize("layout", SPREAD)
def test_the_balancing_loss_is_that_of_one_rank(results, layout):
    [balanced] = results[layout]["balanced"]["gradients"]
    assert error(balanced, *results["one rank"][layout, "balanced"]["gradients"]) < 1e-4
    assert error(balanced, *results[layout]["plain"]["gradients"]) > 1e-2


@pytest.mark.parametrize("layout", SPREAD)
def test_an_adapter_has_the_gradient_that_peft_gives_it(models, results, layout):
    config, factors, gradient = results[layout]["adapter"]
    assert error(gradient, peft_gradient(*models(EXPERT_COUNTS[layout]), config, factors)) < 1e-4


@pytest.mark.parametrize("layout", SPREAD)
def test_a_checkpoint_goes_on_in_this_layout_and_on_one_rank(results, layout):
    kept = results[layout]["saves"]
    moved = results["one rank"][layout, "loads"]
    assert (flat(results[layout]["loads"]["last"]) == flat(kept["last"])).all()
    assert (flat(moved["first"]) == flat(kept["first"])).all()
    assert (flat(moved["middle"]) == flat(kept["middle"])).all()
    assert moved["metrics"]["train/grad_norm"] == pytest.approx(kept["metrics"]["train/grad_norm"], rel=1e-4)
