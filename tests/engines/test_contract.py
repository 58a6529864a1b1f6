"""What the gateway and the trainer rely on, asked of each engine through the one client."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np
import pytest
import torch

from longrein.core.errors import LongreinError, RequestError
from longrein.core.models import ModelFiles
from longrein.core.run_folder import RunFolder
from longrein.core.turns import Sampling, as_ids
from longrein.engines.kinds import BuiltinEngine, SGLangEngine
from longrein.runs.parts import start_engine
from longrein.weights.publisher import Publisher
from longrein.weights.store import WeightStore
from tests.support.engines import assert_engine_holds, named_tensors, nudged, read_weights
from tests.support.models import reference_logprobs, reference_model

PROMPT = as_ids(range(10, 60))


class Contract:
    def __init__(self, host, engine, folder, scratch, dtype):
        self.host, self.engine, self.dtype = host, engine, dtype
        self.tolerance = 1e-3 if dtype == torch.float32 else 0.25
        self.model, self.states = reference_model(folder), [read_weights(folder)]
        self.store = WeightStore(scratch / "weights")
        self.publisher = Publisher(self.store, scratch, 50)
        self.publisher.start(named_tensors(self.states[0]), 0)

    def publish(self):
        self.states.append(nudged(self.states[-1], len(self.states)))
        return self.publisher.publish(named_tensors(self.states[-1]), len(self.states) - 1).number

    def assert_exact(self, prompt, generation, temperature=1.0):
        for version in set(generation.versions):
            self.model.load_state_dict(self.states[version], strict=False)
            with torch.no_grad():
                expected = reference_logprobs(self.model, [*prompt, *generation.ids], len(prompt), temperature)
            gaps = np.abs(expected.numpy() - generation.logprobs)[np.array(generation.versions) == version]
            assert gaps.max() < self.tolerance

    async def assert_holds(self, version):
        assert (await self.engine.info()).version == version
        reported = await self.engine.call("POST", "/weights_checker", {"action": "raw_checksum"})
        assert_engine_holds(reported, self.states[version], self.dtype)

    async def logprobs_are_after_temperature_and_batching_changes_none(self):
        cases = [(PROMPT[: 20 + 4 * i], temperature) for i, temperature in enumerate([1.0, 0.6, 1.3, 0.0, 1.0, 1.0])]
        replies = await asyncio.gather(*(self.engine.generate(p, Sampling(12, t), [2]) for p, t in cases))
        for (prompt, temperature), reply in zip(cases, replies, strict=True):
            self.assert_exact(prompt, reply, temperature or 1.0)

    async def a_prefix_is_reused(self):
        await self.engine.generate(PROMPT, Sampling(1), [2])
        assert (await self.engine.generate(PROMPT, Sampling(1), [2])).cached_tokens == len(PROMPT) - 1

    async def a_stop_token_ends_the_reply_and_is_in_it(self):
        free = await self.engine.generate(PROMPT, Sampling(6, 0.0), [2])
        stopped = await self.engine.generate(PROMPT, Sampling(6, 0.0), [free.ids[2]])
        assert (free.finish_reason, stopped.finish_reason) == ("length", "end")
        assert stopped.ids == free.ids[: free.ids.index(free.ids[2]) + 1]

    async def an_overlong_request_is_refused(self):
        with pytest.raises(RequestError):
            await self.engine.generate(PROMPT, Sampling(4000), [2])

    async def an_update_lands_in_mid_generation(self):
        await self.host.update(self.store, 0)
        number, started = self.publish(), asyncio.Event()

        async def on_tokens(_):
            started.set()

        # Greedy, as a sampled reply of this length would be likely to end before the update.
        reply = asyncio.create_task(self.engine.generate(PROMPT, Sampling(800, 0.0), [2], on_tokens=on_tokens))
        await started.wait()
        await self.host.update(self.store, number)
        generation = await reply
        assert generation.versions == sorted(generation.versions) and set(generation.versions) == {0, number}
        self.assert_exact(PROMPT, generation)
        self.assert_exact(PROMPT, await self.engine.generate(PROMPT, Sampling(8), [2]))  # No old cache is left.
        await self.assert_holds(number)

    async def it_catches_up_over_several_deltas_and_refuses_a_damaged_one(self):
        *_, good, bad = (self.publish() for _ in range(4))
        await self.host.update(self.store, good)
        self.store.delta(bad).write_bytes(self.store.delta(bad).read_bytes()[:-20] + bytes(20))
        with pytest.raises(LongreinError, match="refused"):
            await self.host.update(self.store, bad)
        await self.assert_holds(good)


@pytest.mark.parametrize(
    "kind",
    ["cpu", pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("sglang", marks=pytest.mark.real(area="loop"))],
)
async def test_an_engine_keeps_the_contract(kind, tiny_model, tmp_path, request, offline, subtests):
    config = BuiltinEngine(env={"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {})
    if kind == "sglang":
        env = request.getfixturevalue("sglang_env")
        config = SGLangEngine(program=env["PATH"].partition(":")[0] + "/sglang", env=env)
        offline()
    async with AsyncExitStack() as stack:
        host = await start_engine(stack, config, ModelFiles(tiny_model), RunFolder(tmp_path), 0, {})
        dtype = torch.bfloat16 if kind == "gpu" else torch.float32
        contract = Contract(host, await host.engine(), tiny_model, tmp_path, dtype)
        for clause in (
            contract.logprobs_are_after_temperature_and_batching_changes_none,
            contract.a_prefix_is_reused,
            contract.a_stop_token_ends_the_reply_and_is_in_it,
            contract.an_overlong_request_is_refused,
            contract.an_update_lands_in_mid_generation,
            contract.it_catches_up_over_several_deltas_and_refuses_a_damaged_one,
        ):
            with subtests.test(clause.__name__):
                await clause()
