"""The real SDK against one server on a tiny model. What it should give is worked out with transformers and peft."""

import asyncio
import pickle
import random

import httpx
import openai
import pytest
import tinker
import torch
from tinker import AdamParams, ModelInput, SamplingParams, TensorData
from tinker.proto.request_conv import forward_backward_request_to_proto

from longrein import Episode, LongreinError
from longrein.config.loading import load_config
from longrein.diagnostics.audit import audit
from longrein.runtime.run_folder import RunFolder
from longrein.tinker import sessions
from longrein.tinker.serve import TinkerConfig
from longrein.types.errors import RequestError
from tests.support.folders import change_a_byte
from tests.support.models import reference_logprobs, reference_model
from tests.support.tinker_server import datum, same, tinker_server

STEP = AdamParams(learning_rate=1e-2)
PROMPT = list(range(10, 30))
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    run = tmp_path_factory.mktemp("tinker") / "run"
    with tinker_server(tiny_model, run, "trainer.micro_batch_tokens=100", env={"CUDA_VISIBLE_DEVICES": ""}) as running:
        yield running
        assert "Traceback" not in running.process.log.read_text()


@pytest.fixture
def service(server):
    with tinker.ServiceClient() as client:
        yield client


@pytest.fixture
def new(service, server):
    return lambda **lora: service.create_lora_training_client(server.model, **{"rank": 4, "seed": 0} | lora).result()


def texts(seed, count=6):
    """They share a prompt, and the first two are the same."""
    rng = random.Random(seed)
    rows = [PROMPT + rng.choices(range(3, 300), k=rng.randint(2, 30)) for _ in range(count)]
    return [rows[0], *rows]


def chats(seed):
    return [datum(ids, weights=[0.0] * 19 + [1.0] * (len(ids) - 20)) for ids in texts(seed)]


def train(client, seed, steps=2):
    for step in range(steps):
        client.forward_backward(chats(seed + step), "cross_entropy")
        client.optim_step(STEP)
    return client


def saved(client, name="last"):
    return client.save_weights_for_sampler(name).result().path


def gradient_norm(model):
    return float(torch.cat([each.grad.ravel() for each in model.parameters() if each.grad is not None]).norm())


def clipped(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def gspo(p, q, a, low=1 - 3e-4, high=1 + 4e-4):
    return clipped(((p - q).mean().detach() + p - p.detach()).exp(), a, low, high)


FORMULAS = [
    ("importance_sampling", {}, lambda p, q, a: -(p - q).exp() * a),
    ("ppo", {}, lambda p, q, a: clipped((p - q).exp(), a, 0.8, 1.2)),
    (
        "ppo",
        {"clip_low_threshold": 0.5, "clip_high_threshold": 1.1},
        lambda p, q, a: clipped((p - q).exp(), a, 0.5, 1.1),
    ),
    ("cispo", {"clip_high_threshold": 1.3}, lambda p, q, a: -(p - q).exp().clamp(max=1.3).detach() * p * a),
    ("dro", {"beta": 0.5}, lambda p, q, a: 0.25 * (p - q) ** 2 - p * a),
    ("gspo", {}, gspo),
    ("gspo", {"clip_low_threshold": 0.1, "clip_high_threshold": 9.0}, lambda p, q, a: gspo(p, q, a, 0.1, 9)),
]


def test_each_loss_has_the_value_and_the_gradient_of_its_formula(server, new, subtests):
    model = server.reference(saved(client := train(new(), 0)))
    rows = texts(9)
    generator = torch.Generator().manual_seed(0)
    zeros = [0.0] * 19

    def scores():
        return [reference_logprobs(model, ids, 1) for ids in rows]

    def check(future, loss):
        model.zero_grad()
        loss.backward()
        output = future.result()
        step = client.optim_step(AdamParams(learning_rate=0)).result()
        assert output.metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-4)
        assert step.metrics["grad_norm"] == pytest.approx(gradient_norm(model), rel=1e-4)
        for ours, theirs in zip(output.loss_fn_outputs, scores(), strict=True):
            assert ours["logprobs"].tolist() == pytest.approx(theirs.tolist(), abs=1e-4)

    old = [p[19:].detach() + torch.randn(len(p) - 19, generator=generator) / 2 for p in scores()]
    advantages = [torch.randn(len(q), generator=generator) for q in old]
    data = [
        datum(ids, logprobs=zeros + q.tolist(), advantages=zeros + a.tolist())
        for ids, q, a in zip(rows, old, advantages, strict=True)
    ]
    for name, config, formula in FORMULAS:
        with subtests.test(name, config=config):
            loss = sum(formula(p[19:], q, a).sum() for p, q, a in zip(scores(), old, advantages, strict=True))
            check(client.forward_backward(data, name, config), loss)
    client.forward(chats(1), "cross_entropy")  # It must add no gradient.
    check(client.forward_backward(chats(9), "cross_entropy"), -sum(p[19:].sum() for p in scores()))

    def custom(_, logprobs):
        return (logprobs[0].sum() - logprobs[2].sum()).square() + sum(p.exp().sum() for p in logprobs), {}

    check(client.forward_backward_custom(list(map(datum, rows)), custom), custom(None, scores())[0])


def test_a_position_may_have_several_targets_dense_or_sparse(server, new):
    targets = torch.randint(3, 300, (20, 3), generator=torch.Generator().manual_seed(0))
    weights = torch.zeros(20, 3).index_fill(0, torch.tensor([7, 19]), 0.5)
    client = new()
    expected = reference_model(server.model)(torch.tensor([PROMPT])).logits[0].log_softmax(-1).gather(1, targets)
    for pack in (TensorData.from_torch, TensorData.from_torch_sparse):
        inputs = {"target_tokens": TensorData.from_torch(targets), "weights": pack(weights)}
        data = [tinker.Datum(ModelInput.from_ints(PROMPT), inputs)] * 2 + [datum(PROMPT, weights=[0.0] * 19)]
        output = client.forward(data, "cross_entropy").result()
        assert output.loss_fn_outputs[1]["logprobs"].to_torch().allclose(expected, atol=1e-4)
        assert output.metrics["loss:sum"] == pytest.approx(-2 * (expected * weights).sum().item(), rel=1e-4)


def test_a_step_is_torchs_adamw_with_the_clients_settings(server, new):
    model = server.reference(saved(client := new(train_mlp=False, train_unembed=False), "start"))
    masters = {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}
    assert {name.split(".")[5] for name in masters} == {"self_attn"}
    adam = torch.optim.AdamW(masters.values(), 1e-2, (0.5, 0.7), 1e-2, weight_decay=5)
    for step in range(3):
        client.forward_backward(chats(step), "cross_entropy")
        client.optim_step(
            AdamParams(learning_rate=1e-2, beta1=0.5, beta2=0.7, eps=1e-2, weight_decay=5, grad_clip_norm=3)
        )
        model.zero_grad()
        sum(-reference_logprobs(model, ids, 20).sum() for ids in texts(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 3)
        for name, master in masters.items():
            master.grad = model.get_parameter(name).grad
        adam.step()
        model.load_state_dict({name: each.bfloat16() for name, each in masters.items()}, strict=False)
    for name, ours in server.weights(saved(client)).items():
        theirs = masters[name.replace(".weight", ".default.weight")]
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_two_interleaved_clients_each_end_with_the_weights_that_they_get_alone(server):
    def requests(rank, seed):
        with tinker.ServiceClient() as service:
            client = service.create_lora_training_client(server.model, rank, seed).result()
            for step in range(3):
                yield client.forward_backward(chats(seed + step), "cross_entropy").result()
                yield client.forward_backward(chats(seed + step + 10), "cross_entropy").result()
                yield client.optim_step(AdamParams(learning_rate=1e-2 / rank, beta1=seed / 10)).result()
            yield server.weights(saved(client))

    alone = [list(requests(2, 1))[-1], list(requests(4, 7))[-1]]
    *_, in_turns = zip(requests(2, 1), requests(4, 7), strict=True)
    assert all(map(same, in_turns, alone))


def test_requests_that_come_out_of_order_or_twice_change_nothing(server, new):
    expected = server.weights(saved(train(new(), 0, steps=3)))
    model = new().model_id
    with httpx.Client(base_url=f"{server.url}/api/v1", headers={"x-api-key": server.env["TINKER_API_KEY"]}) as http:

        def send(number):
            if number == 7:
                return http.post("/save_weights_for_sampler", json={"model_id": model, "seq_id": 7, "path": "last"})
            if number % 2 == 0:
                return http.post("/optim_step", json={"model_id": model, "seq_id": number, "adam_params": dict(STEP)})
            work = tinker.types.ForwardBackwardInput(chats(number // 2), "cross_entropy")
            request = tinker.types.ForwardBackwardRequest(forward_backward_input=work, model_id=model, seq_id=number)
            return http.post(
                "/forward_backward", content=forward_backward_request_to_proto(request).SerializeToString()
            )

        def result(number):
            return http.post("/retrieve_future", json=send(number).json())

        for number in (7, 2, 3, 2, 6, 1):
            send(number)
        assert result(3).content == result(3).content and result(2).json()["metrics"]
        for number in (5, 1, 5, 4, 4):
            send(number)
        assert same(server.weights(result(7).json()["path"]), expected)
        assert http.post("/retrieve_future", json=http.post("/unload_model", json={"model_id": model}).json()).json()
        assert "is not loaded" in result(8).json()["error"]


def test_a_batch_that_the_sdk_sends_in_chunks_comes_back_in_order(server, new):
    rows = [[3 + number % 300, 3 + number // 300, 5] for number in range(2100)]  # The SDK sends the first chunk last.
    outputs = new().forward_backward(list(map(datum, rows)), "cross_entropy").result().loss_fn_outputs
    logits = reference_model(server.model)(torch.tensor(rows)).logits[:, :2]
    expected = logits.log_softmax(-1).gather(2, torch.tensor(rows)[:, 1:, None])[..., 0]
    assert torch.stack([each["logprobs"].to_torch() for each in outputs]).allclose(expected, atol=1e-4)


def test_a_refused_request_tells_its_client_why_and_costs_nobody_anything(server, service, new):
    expected = server.weights(saved(train(new(), 0)))
    bystander = train(new(), 0, 1)
    client = train(new(), 0, 1)
    good = chats(0)[0]
    sampler = service.create_sampling_client(base_model=server.model).result()
    image = ModelInput(chunks=[tinker.types.ImageChunk(data=b"x", format="png", expected_tokens=1)])
    rl = datum(PROMPT, logprobs=[-1.0] * 19, advantages=[1.0] * 19)

    def learn(bad, loss="cross_entropy", **config):
        return client.forward_backward([good, bad] if loss == "cross_entropy" else [bad], loss, config)

    def draw(prompt=PROMPT, **settings):
        return sampler.sample(ModelInput.from_ints(prompt), 1, SamplingParams(**settings))

    refused = {
        "Datum 1 .* ids from 0 to": learn(datum([5, 6, 10**6])),
        "weights has the shape": learn(datum(PROMPT, weights=[1.0])),
        "not finite": learn(datum([5, 6], weights=[float("nan")])),
        "has 'mask'": learn(datum([5, 6], mask=TensorData.from_torch(torch.ones(1)))),
        "only text": learn(tinker.Datum(image, {"target_tokens": [5]})),
        "has 2999 tokens": learn(datum([5] * 3000)),
        "lacks": learn(datum(PROMPT), "ppo"),
        "Did you mean 'ppo'": learn(rl, "pppo"),
        "has not published": learn(rl, "stable_reinforce"),
        "no 'beta'": learn(rl, "ppo", beta=1),
        "bound the ratio": learn(rl, "ppo", clip_high_threshold=0.2),
        "beta1 cannot be 1": client.optim_step(AdamParams(beta1=1)),
        "only optimizer": client.optim_step(tinker.types.DimuonParams(learning_rate=1)),
        "peft adapter": client.save_weights_external("copy"),
        "max_rank": service.create_lora_training_client(server.model, rank=65),
        "has the base model": service.create_lora_training_client("Qwen/Qwen3-8B"),
        "has no checkpoint": service.create_training_client_from_state(f"tinker://{client.model_id}/weights/none"),
        "fit with the prompt": draw(max_tokens=3000),
        "temperature must": draw(temperature=-1),
        "The prompt must have": draw([-1]),
    }
    assert client.optim_step(STEP).result().metrics["grad_norm"] == 0
    learn(datum(PROMPT, weights=[3e38] * 19))
    refused["gradient is not finite"] = client.optim_step(STEP)
    for words, future in refused.items():
        with pytest.raises(tinker.RequestFailedError, match=words):
            future.result()
    assert all(same(server.weights(saved(train(each, 1, 1))), expected) for each in (client, bystander))


def test_a_state_goes_on_exactly_and_without_its_optimizer_starts_adam_anew(server, service, new):
    client = train(new(train_attn=False), 0)
    path = client.save_state("two").result().path
    start = server.weights(saved(client, "two"))
    whole = service.create_training_client_from_state_with_optimizer(path).result()
    bare = service.create_training_client_from_state(path).result()
    assert same(server.weights(saved(bare, "start")), start)
    first, second, third = (server.weights(saved(train(each, 5, 1))) for each in (client, whole, bare))
    assert same(first, second) and not same(first, third)
    moved = torch.cat([(third[name].float() - start[name]).abs().ravel() for name in start])
    assert moved.median() == pytest.approx(1e-2, rel=0.05)  # Adam's first step is its learning rate.


def test_checkpoints_are_listed_kept_apart_and_deleted(server, service, new):
    client = new(user_metadata={"renderer": "plain"})
    rest = tinker.RestClient()
    state = client.save_state("a", ttl_seconds=3600, user_metadata={"step": "1"}).result().path
    sampler = saved(client, "a")
    with pytest.raises(tinker.RequestFailedError, match="exists already"):
        client.save_state("a").result()
    newest, oldest = rest.list_checkpoints(client.model_id).result().checkpoints
    assert (newest.tinker_path, oldest.tinker_path, oldest.user_metadata) == (sampler, state, {"step": "1"})
    assert oldest.size_bytes > newest.size_bytes > 0 and (oldest.expires_at - oldest.time).seconds in (3599, 3600)
    client.save_state("a", overwrite=True).result()
    rest.set_checkpoint_ttl_from_tinker_path(sampler, 7200).result()
    run = rest.get_training_run_by_tinker_path(state).result()
    assert run.user_metadata == {"renderer": "plain"} and run.last_sampler_checkpoint.expires_at
    assert rest.list_training_runs(limit=1).result().training_runs == [run]
    assert rest.list_user_checkpoints(limit=1).result().checkpoints == [run.last_checkpoint]
    assert rest.get_weights_info_by_tinker_path(state).result().lora_rank == 4
    with pytest.raises(tinker.BadRequestError, match="needs one from save_weights_for_sampler"):
        service.create_sampling_client(state).result()
    rest.delete_checkpoint_from_tinker_path(sampler).result()
    assert not any(server.folder(sampler).parent.iterdir())


def test_damage_to_a_save_is_named(server, service, new):
    client = new()
    loaders = {
        client.save_state("damaged").result().path: service.create_training_client_from_state,
        saved(client, "damaged"): service.create_sampling_client,
    }
    for path, load in loaders.items():
        file = min(server.folder(path).rglob("*.safetensors"))
        change_a_byte(file)
        with pytest.raises(tinker.TinkerError, match=f"{file.name}: it does not match its checksum"):
            load(path).result()


def test_no_name_leaves_the_run_folder(server, service, new, tmp_path):
    client = new()
    before = set(server.run.parent.rglob("*"))
    for name in ("../../../../out", str(tmp_path / "out"), "..", ".hidden", "a/b", "a\n", "", "x" * 300):
        for future in (client.save_state(name), client.save_weights_for_sampler(name)):
            with pytest.raises(tinker.RequestFailedError, match="is not a checkpoint's path"):
                future.result()
    with pytest.raises(tinker.RequestFailedError, match="is not a checkpoint's path"):
        service.create_training_client_from_state("tinker://../weights/x").result()
    assert set(server.run.parent.rglob("*")) == before and not any(tmp_path.iterdir())


def test_only_the_key_opens_the_api(server):
    with pytest.raises(tinker.AuthenticationError, match="Wrong key"):
        tinker.RestClient(api_key="tml-guess").list_training_runs().result()
    with Episode(server.url) as episode:
        for key in ("", episode.api_key):
            for route in ("create_session", "forward_backward", "retrieve_future", "weights_info"):
                assert (
                    httpx.post(f"{server.url}/api/v1/{route}", json={}, headers={"x-api-key": key}).status_code == 401
                )


def test_each_sampler_keeps_its_own_weights_however_many_there_are(server, service, new):
    client = new()
    prompt = ModelInput.from_ints(PROMPT)
    samplers = [(service.create_sampling_client(base_model=server.model).result(), reference_model(server.model))]
    for step in range(6):  # More than stay on the engine.
        path = saved(train(client, step, 1), f"step-{step}")
        made = service.create_sampling_client(path) if step % 2 else client.save_weights_and_get_sampling_client()
        samplers.append((pickle.loads(pickle.dumps(made.result())), server.reference(path)))
    for _ in range(2):
        asked = [each.sample(prompt, 2, SamplingParams(max_tokens=6, temperature=0.7)) for each, _ in samplers]
        for future, (sampler, model) in zip(asked, samplers, strict=True):
            for reply in future.result().sequences:
                expected = reference_logprobs(model, PROMPT + reply.tokens, 20, 0.7)
                assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
            first, *others = sampler.compute_logprobs(prompt).result()
            assert first is None and others == pytest.approx(reference_logprobs(model, PROMPT, 1).tolist(), abs=1e-3)


def test_an_inflight_sampler_moves_on_with_later_saves(new):
    client = new()
    prompt = ModelInput.from_ints(PROMPT)
    moving, fixed = (
        client.save_weights_and_get_sampling_client(kind=kind).result() for kind in ("inflight", "snapshot")
    )
    before = moving.compute_logprobs(prompt).result()
    after = train(client, 0).save_weights_and_get_sampling_client(kind="inflight").result().compute_logprobs(prompt)
    assert (
        fixed.compute_logprobs(prompt).result() == before != after.result() == moving.compute_logprobs(prompt).result()
    )


def test_sampling_follows_its_parameters(server, new):
    client = new()
    for _ in range(15):  # It learns to say "hello", and end.
        client.forward_backward([datum([*PROMPT, *client.get_tokenizer().encode("hello<|im_end|>")])], "cross_entropy")
        client.optim_step(STEP)
    sampler = client.save_weights_and_get_sampling_client().result()
    decode = client.get_tokenizer().decode

    def draw(count=1, prompt=PROMPT, top=0, **settings):
        settings = SamplingParams(**{"temperature": 0, "max_tokens": 12} | settings)
        return (
            sampler.sample(ModelInput.from_ints(prompt), count, settings, topk_sample_logprobs=top).result().sequences
        )

    [plain] = draw(top=3)
    [endless] = draw(stop=[])
    assert (decode(plain.tokens), plain.stop_reason) == ("hello<|im_end|>", "stop")
    assert (len(endless.tokens), endless.stop_reason) == (12, "length")
    assert plain.topk_logprobs_np.token_ids[:, 0].tolist() == plain.tokens
    assert draw(stop="lo")[0].tokens == draw(stop=plain.tokens[-2:-1])[0].tokens == plain.tokens[:-1]
    once, again = ([tuple(each.tokens) for each in draw(3, [7], temperature=2, seed=1)] for _ in range(2))
    assert once == again and len(set(once)) == 3
    scores = sampler.compute_logprobs(ModelInput.from_ints(PROMPT), prompt_logprobs_last_n=2).result()
    assert [score is None for score in scores] == [True] * 18 + [False] * 2


def test_a_harness_samples_a_path_at_the_gateway_and_its_episode_is_trained_as_it_was_sampled(server, new):
    path = saved(client := train(new(), 0))

    def chat(episode, model, messages=HELLO, **more):
        harness = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)
        return harness.chat.completions.create(model=model, messages=messages, max_tokens=5, **more)

    for name, settings in ((path, {}), ("gpt-4o", {"model": path})):
        with Episode(server.url, **settings) as episode:
            first = chat(episode, name)
            second = chat(episode, name, [*HELLO, first.choices[0].message, *HELLO])
            episode.reward = 1
        [data] = episode.datums(0.5)
        count = first.usage.completion_tokens + second.usage.completion_tokens
        trained = data.loss_fn_inputs
        assert sorted(trained["advantages"].tolist())[-count - 1 :] == [0] + [0.5] * count
        [output] = client.forward([data], "importance_sampling").result().loss_fn_outputs
        gaps = (output["logprobs"].to_torch() - trained["logprobs"].to_torch()) * trained["advantages"].to_torch()
        assert gaps.abs().max() < 1e-4
    with Episode(server.url) as episode:
        chat(episode, path)
        chat(episode, "base", temperature=0.5)
        for name in ("gpt-4o", f"{path}-none"):
            with pytest.raises(openai.NotFoundError):
                chat(episode, name)
    assert len(episode.datums(1, path)) == 1
    for model, words in ((None, "Name the one to train"), ("base", "temperature=1")):
        with pytest.raises(LongreinError, match=words):
            episode.datums(1, model)
    report = audit(RunFolder(server.run).policy(), 64)
    assert (report.problems, report.rescored_turns) == ([], 6)


def test_closing_finishes_what_was_asked_and_frees_the_rest(server):
    with tinker.ServiceClient() as service:
        client = service.create_lora_training_client(server.model, 2).result()
        train(client, 0).save_weights_and_get_sampling_client().result()
        assert any(server.run.glob(".scratch/samplers/*/*"))
    assert not any(server.run.glob(".scratch/samplers/*/*"))
    headers = {"x-api-key": server.env["TINKER_API_KEY"]}
    body = {"model_id": client.model_id}
    assert "session has ended" in httpx.post(f"{server.url}/api/v1/get_info", json=body, headers=headers).text


async def test_a_request_that_never_comes_holds_up_the_later_ones_only_for_a_time(monkeypatch):
    order = sessions.RequestSequencer()
    done = []

    async def request(number):
        async with order.turn(number):
            done.append(number)

    waiting = asyncio.gather(*map(request, (4, 3, 1)))
    await asyncio.sleep(0)
    order.skip_lost_request()
    await asyncio.sleep(0.01)
    assert done == [1]
    monkeypatch.setattr(sessions, "GAP_SECONDS", 0)
    order.skip_lost_request()
    await waiting
    for late in (2, 3):
        with pytest.raises(RequestError, match="has had its turn"):
            await request(late)
    assert done == [1, 3, 4]


@pytest.mark.parametrize("setting", ["trainer.learning_rate=1e-4", "trainer.tensor_parallel=2", "engine.colocate=true"])
def test_a_setting_that_could_have_no_effect_is_refused(setting):
    with pytest.raises(LongreinError, match=setting.partition("=")[0]):
        load_config({"model": "any", "run_dir": "any"}, [setting], TinkerConfig)
