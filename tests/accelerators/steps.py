"""What runs on the fake devices: a whole step, with or without a planted fault."""

from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch

from longrein.trainer.backends.fsdp.optimizer import FsdpOptimizer
from longrein.trainer.backends.torch_common.attention import TreeAttention
from longrein.trainer.backends.torch_common.micro_batches import MicroBatches
from longrein.trainer.objectives.experience import experience_of
from longrein.trainer.objectives.policy_gradient import PolicyGradient
from tests.accelerators.fake_device import Transfer, recording
from tests.trainer.episodes import as_loaded, random_groups


@dataclass(frozen=True, kw_only=True)
class StepTrace:
    device: str
    backend: str
    dtypes: set[str]
    """The dtypes of the exported weights."""
    passes: int
    updates: int
    transfers: list[Transfer]


def whole_step(runtime, model, fault=nullcontext):
    """Load a model, take two steps and export the weights. Only the second step is traced, as the first checks more."""
    algorithm = PolicyGradient.load(runtime.config, runtime.load_model, model, None)
    experience = experience_of(*as_loaded(random_groups(0)))
    with fault():
        algorithm.step(experience, 1.0)
        with (
            recording() as transfers,
            _calls(MicroBatches, "record") as passes,
            _calls(FsdpOptimizer, "step") as updates,
        ):
            algorithm.step(experience, 1.0)
    dtypes = {tensor.dtype for tensor in algorithm.policy.export_weights() if tensor.bits.size}
    return StepTrace(
        device=str(runtime.dims.device),
        backend=runtime.requested_backend,
        dtypes=dtypes,
        passes=passes.call_count,
        updates=updates.call_count,
        transfers=transfers,
    )


def _calls(owner, method):
    return patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def _around_attention(change):
    attend = TreeAttention.__call__
    return patch.object(TreeAttention, "__call__", lambda *args, **kwargs: change(attend(*args, **kwargs)))


def tensor_left_on_the_host():
    return _around_attention(lambda output: output * torch.ones(output.shape[-1], dtype=output.dtype))


def tensor_made_on_cuda():
    return _around_attention(lambda output: output * torch.ones(output.shape[-1], dtype=output.dtype, device="cuda"))


def read_in_every_layer():
    return _around_attention(lambda output: output.nan_to_num() if output.isnan().any() else output)
