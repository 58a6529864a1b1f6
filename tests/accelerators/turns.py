"""What runs on the fake devices for colocation: the orchestrator's own steps, against a rank in the same process."""

import asyncio
import gc
import sys
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from longrein.engines.colocation import GpuTurns
from longrein.engines.config import BuiltinEngine
from longrein.orchestrator.policy_runtime import PolicyRuntime, PolicyRuntimes
from longrein.trainer.backends.base import RankContext
from longrein.trainer.backends.torch_common.micro_batches import MicroBatches
from longrein.trainer.client import Trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.protocol import ExampleBranch, TrainJob
from longrein.trainer.worker import TrainWorker
from longrein.types.versions import Version
from tests.accelerators.fake_device import WORLD_SIZE, Transfer, recording

STEPS = 2
LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class TurnTrace:
    passes: int
    transfers: list[Transfer]
    """Those of the step, its publishing and its checkpoint."""
    checkpoint_bytes: int
    bytes_left: int
    """What the trainer's tensors hold on the device when the engines wake."""


class _Rank:
    """Takes a `WorkerGroup`'s place."""

    def __init__(self, worker):
        self._worker = worker

    async def call(self, request, result_type):
        result = self._worker.handle(request)
        return result.result() if isinstance(result, Future) else result


class _ReadingPublisher:
    """Reads the whole export, as a publisher does. The real one needs the other ranks' checksums."""

    seconds_held = 0.0

    def __init__(self, export_weights):
        self._export_weights = export_weights
        self.version = Version(policy="policy", number=0, parent=None, checksum="", step=0)

    def begin(self, step):
        assert sum(tensor.bits.size for tensor in self._export_weights())
        self.version = Version(policy="policy", number=step, parent=step - 1, checksum="", step=step)
        return self.version

    def idle(self):
        return _SameThread().submit(lambda: None)


class _SameThread:
    """Takes the checkpoint thread's place, since transfers are recorded only on this one."""

    def submit(self, work, *arguments):
        done = Future()
        done.set_result(work(*arguments))
        return done


def colocated_steps(runtime, model, folder):
    """Trace each of some colocated steps, with its publishing and its checkpoint."""
    held_before = _bytes_on_device()  # Earlier cases may have left some.
    runtime.dims.checkpoint_thread = _SameThread()
    job = TrainJob(run_dir=str(folder), model=str(model), objective="sft", steps=STEPS)
    with patch.object(TrainWorker, "_start_publisher", lambda self: _ReadingPublisher(self._models[0].export_weights)):
        worker = TrainWorker(job, runtime.config, runtime, 0)
    trainer = Trainer(_Rank(worker), worker._publisher.version)
    pool = SimpleNamespace(config=BuiltinEngine(colocate=True), turns=GpuTurns([]), update_to=AsyncMock())
    policies = PolicyRuntimes([PolicyRuntime(folder=job.folder, trainer=trainer, pool=pool, started_pool=pool)])
    tokens = np.random.default_rng(0).integers(3, 200, (4 * WORLD_SIZE, LENGTH), dtype="<i4")
    examples = [[ExampleBranch(ids=ids.tobytes(), spans=[(1, LENGTH)])] for ids in tokens]

    async def take_steps():
        await policies.wake_engines()
        traces = []
        for step in range(1, STEPS + 1):
            checkpoint = folder / f"checkpoint-{step}"
            counting = patch.object(MicroBatches, "record", autospec=True, side_effect=MicroBatches.record)
            with recording() as transfers, counting as passes:
                async with policies.publishing():
                    await policies.train(step, examples, AsyncMock())
                await trainer.save(checkpoint)
            pass_count = passes.call_count
            del counting, passes  # The mock holds each call's tensors.
            trace = TurnTrace(
                passes=pass_count,
                transfers=transfers,
                checkpoint_bytes=sum(path.stat().st_size for path in checkpoint.rglob("*.safetensors")),
                bytes_left=_bytes_on_device() - held_before,
            )
            traces.append(trace)
        return traces

    return asyncio.run(take_steps())


def megatron_steps(runtime, model, folder, tokens):
    """The same on Megatron, whose runtime needs a random generator on the device, and new groups for each case."""
    generator = torch.Generator()
    random_state = {
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
    }

    def stay(parameter, moved):
        """`Module.to` swaps even a fake tensor that is on the device already, which torch then refuses."""
        assert (parameter.device, parameter.dtype) == (moved.device, moved.dtype)

    with patch.multiple("torch.cuda", **random_state), patch("torch.utils.swap_tensors", stay):
        config = TrainerConfig(backend="megatron", ranks=WORLD_SIZE, micro_batch_tokens=tokens)
        megatron = config.backend.build(config, RankContext(rendezvous="unused"))
        # Fake tensors have no coalesced collectives, so each is made alone.
        with patch(
            "megatron.core.distributed.param_and_grad_buffer._coalescing_manager", lambda *_, **__: nullcontext()
        ):
            traces = colocated_steps(megatron, model, folder)
    sys.modules["megatron.core.parallel_state"].destroy_model_parallel()
    return traces


def forgetful_steps(runtime, model, folder):
    """The same, with a planted fault: the optimizer's state stays on the device."""
    from longrein.trainer.backends.fsdp.model import FsdpModel

    with patch.object(FsdpModel, "_state_tensors", lambda self: self._model.parameters()):
        return colocated_steps(runtime, model, folder)


def _bytes_on_device():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) is FakeTensor and value.device.type != "meta"]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
