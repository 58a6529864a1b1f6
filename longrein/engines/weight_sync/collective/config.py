"""The settings of the collective transport."""

from pydantic import PositiveFloat
from typing_extensions import override

from longrein.config.base import Timeout
from longrein.engines.config import Engine
from longrein.engines.weight_sync.base import ReceiverContext, SenderContext, WeightReceiver, WeightSender, WeightSync


class CollectiveWeightSync(WeightSync):
    """The ranks broadcast the whole model into the engines' workers, by NCCL on GPUs and by gloo on a CPU.

    Engine hosts then keep no copy of the weights. But the trainer waits, and every engine pauses, while all of the
    model is sent. It is for whole weights, and for engines that the run starts on GPUs of their own.
    """

    bucket_megabytes: PositiveFloat = 256
    """The size of one broadcast. A rank needs twice this in free GPU memory, or twice its largest tensor."""
    timeout: Timeout[PositiveFloat] = 60
    """Seconds that an engine may take to join a rank, or to load one bucket, before it is started again."""

    @override
    def sender(self, context: SenderContext) -> WeightSender:
        from longrein.engines.weight_sync.collective.sender import CollectiveSender

        return CollectiveSender(context, bucket_bytes=round(self.bucket_megabytes * 1e6), timeout=self.timeout)

    @override
    def receiver(self, context: ReceiverContext) -> WeightReceiver:
        from longrein.engines.weight_sync.collective.receiver import CollectiveReceiver

        return CollectiveReceiver(context, timeout=self.timeout)

    @override
    def check_engine(self, engine: Engine, *, lora: bool, quantized: bool) -> None:
        flags = {argument.partition("=")[0] for argument in getattr(engine, "args", ())}
        obstacles = {
            "trainer.lora, as engines load an adapter from files": lora,
            "trainer.quantization, as engines repack such weights when they load them": quantized,
            "engine.url, as an engine that fails half-way must be started again": engine.url,
            "engine.weights_url, as it moves no files": engine.weights_url,
            "engine.colocate, as NCCL cannot join two processes on one GPU": engine.colocate,
            "engine.draft_tokens, as a broadcast does not reach every engine's draft": engine.draft_tokens,
            "engine.data_parallel": getattr(engine, "data_parallel", 1) > 1,
            "engine.pipeline_parallel": getattr(engine, "pipeline_parallel", 1) > 1,
            "--quantization in engine.args, whose rounding defeats the proof": flags & {"--quantization", "-q"},
        }
        for obstacle, is_present in obstacles.items():
            if is_present:
                raise ValueError(f'trainer.weight_sync = "collective" cannot be used with {obstacle}. "delta" can')

    @override
    def for_engine(self, engine: Engine) -> Engine:
        return engine.for_collective()
