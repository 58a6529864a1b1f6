"""On a fake GPU, a colocated trainer's state moves once each way in a step, however many passes that has."""

import pytest

from tests.accelerators import turns
from tests.accelerators.fake_device import WORLD_SIZE, on_fake_device, write_hollow_model

pytestmark = pytest.mark.real(area="accelerators")

HIDDEN, INTERMEDIATE, VOCABULARY, LAYERS = 2048, 8192, 8192, 2
PARAMETERS = 2 * VOCABULARY * HIDDEN + HIDDEN + LAYERS * (4 * HIDDEN**2 + 3 * HIDDEN * INTERMEDIATE + 2 * HIDDEN)
MASTERS_AND_MOMENTS = 12 * PARAMETERS / WORLD_SIZE
STATE = {"fsdp": MASTERS_AND_MOMENTS, "megatron": MASTERS_AND_MOMENTS + 2 * PARAMETERS}
"""A rank's bytes. With data parallelism alone, each of Megatron's also has the whole model in bf16."""
EXPORT = 2 * PARAMETERS
"""The published weights, which the first rank reads whole."""
SLACK = 0.02 * MASTERS_AND_MOMENTS
"""For tokens, scores, padding and rotary frequencies."""
PASSES = (1, 4)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Gives the traces of a case's steps, or raises what they raised."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCABULARY}
    model = write_hollow_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=LAYERS, **sizes)

    def case(function, *arguments, **table):
        return function, table, model, tmp_path_factory.mktemp("run"), *arguments

    cases = {}
    for passes in PASSES:
        tokens = 4 * turns.LENGTH // passes
        cases["fsdp", passes] = case(turns.colocated_steps, micro_batch_tokens=tokens)
        cases["megatron", passes] = case(turns.megatron_steps, tokens)
    cases["each pass"] = case(turns.colocated_steps, cpu_offload=True, micro_batch_tokens=turns.LENGTH)
    cases["forgetful"] = case(turns.forgetful_steps)
    results = on_fake_device("cuda", cases)

    def traces(key):
        if isinstance(results[key], Exception):
            raise results[key]
        return results[key]

    return traces


def assert_one_move_each_way(trace, state):
    assert trace.bytes_left < SLACK, "The device is not free."
    to_device = sum(transfer.bytes for transfer in trace.transfers if not transfer.to_host)
    to_host = sum(transfer.bytes for transfer in trace.transfers if transfer.to_host)
    assert to_device == pytest.approx(state, abs=SLACK), "The state does not move to the device once."
    assert to_host == pytest.approx(state + EXPORT, abs=SLACK), "The state does not move to the host once."


@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("backend", STATE)
def test_a_step_with_its_publishing_and_its_checkpoint_moves_the_state_once_each_way(traced, backend, passes):
    traces = traced((backend, passes))
    assert [trace.passes for trace in traces] == [passes] * turns.STEPS
    for trace in traces:
        assert_one_move_each_way(trace, STATE[backend])
        assert trace.checkpoint_bytes > MASTERS_AND_MOMENTS - SLACK


@pytest.mark.parametrize(("fault", "words"), [("each pass", "to the device once"), ("forgetful", "is not free")])
def test_the_proof_fails_if_the_state_moves_in_each_pass_or_stays_behind(traced, fault, words):
    [*_, trace] = traced(fault)
    with pytest.raises(AssertionError, match=words):
        assert_one_move_each_way(trace, STATE["fsdp"])
