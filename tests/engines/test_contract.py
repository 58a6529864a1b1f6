"""What the gateway and the trainer rely on, asked of each engine through its client."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from longrein.engines.clients.base import engine_session
from longrein.engines.config import BuiltinEngine, Engine
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import local_engines
from longrein.runtime.run_folder import RunFolder
from longrein.testing.single_rank import single_rank_publisher
from longrein.types.errors import LongreinError, RequestError
from longrein.types.turns import as_ids
from longrein.weights.store import WeightStore
from tests.support.engines import assert_engine_holds, named_tensors, nudged, read_weights, request_for
from tests.support.models import reference_logprobs, reference_model

PROMPT = as_ids(range(10, 60))


class Contract:
    def __init__(self, sidecar, engine, folder, scratch, dtype):
        self.sidecar = sidecar
        self.engine = engine
        self.dtype = dtype
        self.cacheable = len(PROMPT) - 1 if engine.api == "sglang" else len(PROMPT) // 16 * 16  # vLLM has blocks.
        self.tolerance = 1e-3 if dtype == torch.float32 else 0.25
        self.model = reference_model(folder)
        self.states = [read_weights(folder)]
        self.store = WeightStore(scratch / "weights")
        self.publisher = single_rank_publisher(self.store, scratch, 50, lambda: named_tensors(self.states[-1]))
        self.publisher.start(0)

    def publish(self):
        self.states.append(nudged(self.states[-1], len(self.states)))
        return self.publisher.publish(len(self.states) - 1).number

    async def update(self, number, keep_kv=False):
        for version, path in self.store.files_to_reach(number, (await self.sidecar.status()).staged):
            await self.sidecar.stage(version, path)
        await self.sidecar.load(self.store.version(number), keep_kv=keep_kv)

    def assert_exact(self, prompt, generation, temperature=1.0):
        for version in set(generation.versions):
            self.model.load_state_dict(self.states[version], strict=False)
            with torch.no_grad():
                expected = reference_logprobs(self.model, [*prompt, *generation.ids], len(prompt), temperature)
            gaps = np.abs(expected.numpy() - generation.logprobs)[np.array(generation.versions) == version]
            assert gaps.max() < self.tolerance

    async def assert_holds(self, version):
        assert (await self.engine.info()).version == version
        if self.engine.api == "vllm":
            assert_engine_holds(
                {"ranks": [{"checksums": (await self.engine.checksums(None))[0]}]}, self.states[version]
            )
            self.assert_exact(PROMPT, await self.engine.generate(request_for(PROMPT, 8)))
            return
        reported = await self.engine.call("POST", "/weights_checker", {"action": "raw_checksum"})
        assert_engine_holds(reported, self.states[version], self.dtype)

    async def logprobs_are_after_temperature_and_batching_changes_none(self):
        cases = [(PROMPT[: 20 + 4 * i], temperature) for i, temperature in enumerate([1.0, 0.6, 1.3, 0.0, 1.0, 1.0])]
        replies = await asyncio.gather(*(self.engine.generate(request_for(p, 12, t)) for p, t in cases))
        for (prompt, temperature), reply in zip(cases, replies, strict=True):
            self.assert_exact(prompt, reply, temperature or 1.0)

    async def a_prefix_is_reused(self):
        await self.engine.generate(request_for(PROMPT, 1))
        assert (await self.engine.generate(request_for(PROMPT, 1))).cached_tokens == self.cacheable

    async def a_stop_token_ends_the_reply_and_is_in_it(self):
        free = await self.engine.generate(request_for(PROMPT, 6, 0.0))
        stopped = await self.engine.generate(request_for(PROMPT, 6, 0.0, stop_ids=[free.ids[2]]))
        assert (free.finish_reason, stopped.finish_reason) == ("length", "end")
        assert stopped.ids == free.ids[: free.ids.index(free.ids[2]) + 1]

    async def an_overlong_request_is_refused(self):
        with pytest.raises(RequestError):
            await self.engine.generate(request_for(PROMPT, 4000))

    async def an_update_lands_in_mid_generation(self):
        await self.update(0)
        number = self.publish()
        started = asyncio.Event()

        async def on_tokens(_):
            started.set()

        # Greedy, as a sampled reply of this length would be likely to end before the update.
        reply = asyncio.create_task(self.engine.generate(request_for(PROMPT, 800, 0.0), on_tokens=on_tokens))
        await started.wait()
        await self.update(number)
        generation = await reply
        assert generation.versions == sorted(generation.versions) and set(generation.versions) == {0, number}
        self.assert_exact(PROMPT, generation)
        self.assert_exact(PROMPT, await self.engine.generate(request_for(PROMPT, 8)))
        await self.assert_holds(number)

    async def a_reply_waits_while_the_engine_sleeps(self):
        started = asyncio.Event()

        async def on_tokens(_):
            started.set()

        reply = asyncio.create_task(self.engine.generate(request_for(PROMPT, 400, 0.0), on_tokens=on_tokens))
        await started.wait()
        await self.engine.offload()
        assert not (await asyncio.wait([reply], timeout=0.3))[0]
        await self.engine.onload()
        generation = await reply
        assert (len(generation.ids), generation.finish_reason) == (400, "length")
        self.assert_exact(PROMPT, generation)

    async def an_update_leaves_no_old_cache(self):
        await self.engine.generate(request_for(PROMPT, 1))
        await self.update(self.publish())
        assert (await self.engine.generate(request_for(PROMPT, 1))).cached_tokens == 0

    async def alternatives_are_the_likeliest_tokens(self):
        reply = await self.engine.generate(request_for(PROMPT, 3, 0.0, alternatives=4))
        assert [len(top) for top in reply.alternatives] == [4] * 3
        assert [top[0][1] for top in reply.alternatives] == reply.ids

    async def weights_cannot_be_changed_without_the_key(self):
        async with engine_session() as session:
            with pytest.raises(LongreinError, match="refused our key"):
                await type(self.engine)(session, self.engine.url, "wrong").reload(Path("none"), 99, keep_kv=False)

    async def a_kept_cache_serves_only_those_who_name_it(self):
        await self.engine.generate(request_for(PROMPT, 1, cache_salt="old"))
        await self.update(number := self.publish(), keep_kv=True)
        old, new = [await self.engine.generate(request_for(PROMPT, 4, cache_salt=name)) for name in ("old", "new")]
        assert (old.cached_tokens, new.cached_tokens, set(old.versions)) == (self.cacheable, 0, {number})
        self.assert_exact(PROMPT, new)

    async def each_chunk_names_its_version(self):
        seen = []

        async def on_tokens(so_far):
            seen.append((len(so_far.ids), so_far.versions[:]))

        await self.engine.generate(request_for(PROMPT, 100, 0.0), on_tokens=on_tokens)
        assert seen and all(versions == [self.publisher.version.number] * count for count, versions in seen)

    async def it_catches_up_over_several_deltas_and_refuses_a_damaged_one(self):
        *_, good, bad = (self.publish() for _ in range(4))
        await self.update(good)
        self.store.delta(bad).write_bytes(self.store.delta(bad).read_bytes()[:-20] + bytes(20))
        with pytest.raises(LongreinError, match=r"422.* is damaged"):
            await self.update(bad)
        await self.assert_holds(good)


@pytest.mark.parametrize(
    "kind",
    [
        "cpu",
        pytest.param("gpu", marks=pytest.mark.gpu),
        *(pytest.param(kind, marks=pytest.mark.real(area="loop")) for kind in ("sglang", "vllm")),
    ],
)
async def test_an_engine_keeps_the_contract(kind, tiny_model, tmp_path, request, subtests):
    config = BuiltinEngine(env={"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {})
    if kind in ("sglang", "vllm"):
        env = request.getfixturevalue(f"{kind}_env")
        config = Engine.model_validate({"kind": kind, "program": f"{env['PATH'].partition(':')[0]}/{kind}", "env": env})
        request.getfixturevalue("offline")()
    async with AsyncExitStack() as stack:
        [launch] = await stack.enter_async_context(
            local_engines(config, ModelFiles(tiny_model), RunFolder(tmp_path).policy(), "key", 0, {})
        )
        [sidecar] = await stack.enter_async_context(launch())
        dtype = torch.bfloat16 if kind == "gpu" and torch.accelerator.is_available() else torch.float32
        contract = Contract(sidecar, await sidecar.engine(), tiny_model, tmp_path, dtype)
        clauses = [
            contract.logprobs_are_after_temperature_and_batching_changes_none,
            contract.a_prefix_is_reused,
            contract.a_stop_token_ends_the_reply_and_is_in_it,
            contract.an_overlong_request_is_refused,
            contract.an_update_lands_in_mid_generation,
            contract.a_reply_waits_while_the_engine_sleeps,
            contract.a_kept_cache_serves_only_those_who_name_it,
            contract.an_update_leaves_no_old_cache,
            contract.alternatives_are_the_likeliest_tokens,
            contract.weights_cannot_be_changed_without_the_key,
            contract.each_chunk_names_its_version,
            contract.it_catches_up_over_several_deltas_and_refuses_a_damaged_one,
        ]
        if kind == "vllm":  # Its chunks carry no version.
            clauses.remove(contract.each_chunk_names_its_version)
        for clause in clauses:
            with subtests.test(clause.__name__):
                await clause()
