"""What needs a server of its own: a restart, several ranks, clients that vanish, and SGLang."""

import subprocess
import sys

import openai
import pytest
import tinker
from tinker import AdamParams, ModelInput, SamplingParams

from longrein import Episode
from tests.support.commands import longrein, survivors
from tests.support.gateway import until
from tests.support.models import reference_logprobs
from tests.support.tinker_server import datum, same, tinker_server

PROMPT = list(range(10, 30))
SGLANG = 'engine={kind="sglang", args=["--lora-backend", "torch_native"], env={CPU_NO_PINNING="1"}}'


def train(client, seed):
    client.forward_backward([datum(list(range(seed + n, seed + 40))) for n in range(3, 9)], "cross_entropy")
    client.optim_step(AdamParams(learning_rate=1e-2, eps=1e-3)).result()
    return client


def assert_sampled_exactly(server, service, paths):
    samplers = [service.create_sampling_client(path).result() for path in paths]
    asked = [each.sample(ModelInput.from_ints(PROMPT), 2, SamplingParams(max_tokens=8)) for each in samplers]
    for path, future in zip(paths, asked, strict=True):
        for reply in future.result().sequences:
            expected = reference_logprobs(server.reference(path), PROMPT + reply.tokens, len(PROMPT))
            assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def assert_many_adapters_share_the_engines(server, service):
    shapes = [{"rank": 4}, {"rank": 8, "train_unembed": False}, {"rank": 16, "train_attn": False}]
    clients = [service.create_lora_training_client(server.model, **shape).result() for shape in shapes]
    paths = [train(each, n).save_weights_for_sampler(f"{n}").result().path for n in range(4) for each in clients]
    for _ in range(2):  # Most are unloaded between.
        assert_sampled_exactly(server, service, paths)


@pytest.mark.real(area="tinker")
def test_what_was_saved_outlives_a_kill_and_goes_on_with_any_ranks_or_engines(
    tiny_model, tmp_path, sglang_env, offline
):
    """It is one test because the SDK's thread stays in the network namespace in which it is first used."""
    offline()
    with tinker_server(tiny_model, run := tmp_path / "run") as server:
        client = train(tinker.ServiceClient().create_lora_training_client(server.model, 4).result(), 0)
        state = client.save_state("one").result().path
        expected = server.weights(path := train(client, 1).save_weights_for_sampler("two").result().path)
        started = server.process.descendants()
        port = server.url.rpartition(":")[2]
        server.process.process.kill()
        assert len(started) >= 2 and not survivors(started)
    for layout in ([], ["trainer.ranks=2", "trainer.micro_batch_tokens=40", "engine.replicas=2"], [SGLANG]):
        restarted = tinker_server(tiny_model, run, "--port", port, *layout, env=sglang_env)
        with restarted as server, tinker.ServiceClient() as service:
            with pytest.raises(tinker.NotFoundError, match="has been restarted"):
                client.save_state("late").result()
            resumed = service.create_training_client_from_state_with_optimizer(state).result()
            with pytest.raises(tinker.RequestFailedError):
                resumed.forward_backward([datum([5, 10**6])], "cross_entropy").result()
            ours = server.weights(again := train(resumed, 1).save_weights_for_sampler("two").result().path)
            assert (
                all(ours[name].allclose(expected[name], 0.01, 1e-5) for name in ours)
                if layout
                else same(ours, expected)
            )
            assert resumed.save_state("again").result().path and again != path
            assert_sampled_exactly(server, service, [path, again])
            assert_many_adapters_share_the_engines(server, service)
            with Episode(server.url) as episode:
                harness = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
                harness.chat.completions.create(model=path, messages=[{"role": "user", "content": "hi"}], max_tokens=4)
    longrein("audit", run)


@pytest.mark.slow
async def test_a_vanished_clients_session_and_a_checkpoint_whose_time_is_up_are_cleared(tiny_model, tmp_path, offline):
    offline()
    script = f"""import os, tinker
client = tinker.ServiceClient().create_lora_training_client("{tiny_model}", 2).result()
client.save_state("brief", ttl_seconds=5), client.save_state("kept")
client.save_weights_and_get_sampling_client().result()
os._exit(0)"""
    with tinker_server(tiny_model, tmp_path / "run", "expire_after=15") as server:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert any(server.run.glob(".scratch/samplers/*")) and any(server.run.glob("weights/*/weights/brief"))
        await until(lambda: not any(server.run.glob(".scratch/samplers/*")), 60)
        await until(lambda: [each.name for each in server.run.glob("weights/*/weights/*")] == ["kept"], 60)
        started = server.process.descendants()
        assert server.process.press_ctrl_c() == 130 and not survivors(started)
        assert "Traceback" not in server.process.log.read_text()
