"""The first of many trainer ranks, on a fake GPU or NPU. It shows where tensors are, and what crosses to the host.

A tensor on the device has a shape and no values, so a model of any width costs no memory. Work on the host stays real.
Collectives move nothing, and every other rank is taken to say what this one says.
"""

import json
import math
import struct
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.accelerators import fake_driver
from tests.support.commands import REPOSITORY
from tests.support.models import byte_tokenizer, write_tokenizer

aten = torch.ops.aten
WORLD_SIZE = 64
_LARGE = 2**20
"""A read from the device gives ones. One of more elements, such as a weight, gives pages that are never touched."""
_recordings = []


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """A copy between the host and the device. Waiting for the whole device counts as a read of no bytes."""

    to_host: bool
    bytes: int
    blocking: bool
    """Whether the host waits for the device's stream to drain, which makes it a host sync."""
    place: str
    """The innermost function of Longrein that it came from, such as "micro_batches.py:record"."""


class CaseFailed(Exception):
    """The traceback of what a case raised. That itself may hold fake tensors, which cannot leave their process."""


def on_fake_device(device_type, cases):
    """Return each case's result, or a `CaseFailed`, under the case's key.

    A case is a function, keys of [trainer] and more arguments. The function gets a new runtime, and those arguments.
    """
    return fake_driver.in_new_process(_run_cases, device_type, cases)


@contextmanager
def recording():
    """Yield a list that gains every `Transfer` of the block."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def write_hollow_model(folder, kind, **settings):
    """Write a model of any size whose weights are all zero, as a sparse file that takes no disk."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, dtype="bfloat16", tie_word_embeddings=False, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    write_tokenizer(folder, byte_tokenizer())
    config.save_pretrained(folder)
    header = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, tensor in model.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [size, size + 2 * tensor.numel()]}
        size += 2 * tensor.numel()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return folder


class _FakeDeviceMode(TorchDispatchMode):
    """Sends the device's operations to `FakeTensorMode`, which refuses to mix devices as a real one does."""

    def __init__(self, device_type):
        super().__init__()
        self._device_type = device_type
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):
            return NotImplemented  # A DTensor first turns this into operations on its local tensor.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operation(*args, **kwargs)  # A DTensor is working out its shapes.
        if operation is aten._pin_memory.default:
            return args[0].clone()
        if operation is aten.is_pinned.default:
            return False
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}

        if not any(map(self._is_on_device, tree_leaves((args, kwargs)))):
            return operation(*args, **kwargs)
        if operation is aten._local_scalar_dense.default:
            return self._read_number(args[0])
        if operation is aten.record_stream.default:
            return None
        if operation is aten.copy_.default:
            return self._copy(*args, **kwargs)
        if operation is aten._to_copy.default:
            return self._move(*args, **kwargs)
        try:
            with self._fake:
                return operation(*args, **kwargs)
        except DynamicOutputShapeException:
            return self._sized_by_values(operation, *args, **kwargs)

    def _is_on_device(self, value):
        device = value.device if isinstance(value, torch.Tensor) else value
        return isinstance(device, torch.device) and device.type == self._device_type

    def _read_number(self, tensor):
        _record(tensor, to_host=True)
        return 1.0 if tensor.is_floating_point() else False if tensor.dtype == torch.bool else 0

    def _copy(self, target, source, non_blocking=False):
        if self._is_on_device(target) != self._is_on_device(source):
            _record(source, to_host=self._is_on_device(source), blocking=not non_blocking)
        source.expand_as(target)  # This checks the shapes.
        return target

    def _move(self, source, **kwargs):
        device = kwargs.get("device") or source.device
        to_host = device.type == "cpu"
        if to_host or source.device.type == "cpu":
            _record(source, to_host=to_host, blocking=not kwargs.get("non_blocking"))
        if to_host:
            values = torch.empty(source.shape, dtype=kwargs.get("dtype") or source.dtype)
            return values.fill_(1) if values.numel() < _LARGE else values
        with self._fake:
            return aten._to_copy.default(source, **kwargs)

    def _sized_by_values(self, operation, tensor, *args, **kwargs):
        """Answer an operation for which the host must first read the size of the result."""
        _record(tensor.new_empty(()), to_host=True)
        with self._fake:
            if operation is aten.bincount.default:
                length = args[1] if len(args) > 1 else kwargs["minlength"]
                return tensor.new_empty(length)
            if operation is aten.nonzero.default:
                return tensor.new_empty(tensor.numel(), tensor.dim(), dtype=torch.int64)
        raise NotImplementedError(f"{operation} makes the host wait for the device, and has no stand-in here.")


def _record(tensor, *, to_host, blocking=True):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(f"{REPOSITORY}/longrein/"):
        frame = frame.f_back
    place = f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}" if frame else ""
    size = math.prod(tensor.shape) * tensor.element_size()
    for transfers in _recordings:
        transfers.append(Transfer(to_host=to_host, bytes=size, blocking=blocking, place=place))


def _flex_attention(query, key, value, score_mod, mask, scale, **_):
    """Stand in for the compiled kernel, which has a proof of its own. It uses every tensor that the kernel would."""
    nodes = torch.arange(query.shape[2], device=query.device)
    seen = mask.mask_mod(0, 0, nodes[:, None], nodes) & (mask.kv_num_blocks.sum(-1, keepdim=True) > 0)
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = (query @ key.mT * scale).float().where(seen, -math.inf)
    return scores.softmax(-1).to(value.dtype) @ value, SimpleNamespace(lse=scores.logsumexp(-1))


def _without_fla(kernels):
    """Stand in for flash-linear-attention's kernels. These use every tensor that those would, and give their shapes."""

    def convolve(inputs, weight, bias, activation):
        return inputs * weight.sum(-1) + (0 if bias is None else bias), None

    def scan(query, key, *, v, g, initial_state, cu_seqlens, beta=1, **_):
        outputs = (v * (g * beta)[..., None] * (query * key).sum()).to(v.dtype)
        states = outputs.float().sum() * (
            cu_seqlens[1:, None, None, None] + (0 if initial_state is None else initial_state)
        )
        return outputs, states.expand(-1, v.shape[2], key.shape[-1], v.shape[-1])

    kernels._causal_conv1d = convolve
    kernels._chunk_gated_delta_rule = kernels._chunk_simple_gla = scan


@contextmanager
def _fake_world(backends):
    """Make every process group a fake one. `backends` gains what each runtime asks for."""
    from torch.testing._internal.distributed.fake_pg import FakeStore, _create_fake_pg

    from longrein.trainer.backends.torch_common.collectives import TorchCollectives

    dist.Backend.register_backend(
        "hollow", _create_fake_pg, extended_api=True, devices=["cpu", torch.accelerator.current_accelerator().type]
    )
    dist.init_process_group("hollow", store=FakeStore(), rank=0, world_size=WORLD_SIZE)
    new_group = dist.new_group
    with (
        patch.object(dist, "init_process_group", lambda backend, *_, **__: backends.append(backend)),
        patch.object(dist, "new_group", lambda ranks=None, backend=None, **options: new_group(ranks, **options)),
        patch.object(TorchCollectives, "gather", lambda self, value, kind: [value] * self.size),
    ):
        yield


def _run_cases(device_type, cases):
    if device_type == "cuda":
        fake_driver.pretend_cuda(fake_driver.CARDS["sm90"])
    else:
        fake_driver.pretend_npu()

    from torch.distributed.fsdp._fully_shard import _fsdp_init

    from longrein.models.recurrence.kernels import FlaKernels
    from longrein.trainer.backends.base import RankContext
    from longrein.trainer.backends.torch_common import attention
    from longrein.trainer.config import TrainerConfig

    fake_driver.pretend_streams(device_type)
    torch._C._accelerator_synchronizeDevice = lambda index: _record(torch.empty(0), to_host=True)
    # It moves buffers by assigning to `.data`, which cannot turn a real tensor into a fake one.
    _fsdp_init._move_states_to_device = lambda *_: None
    FlaKernels.__init__ = _without_fla
    attention._compiled = lambda: _flex_attention
    results = {}
    backends = []
    with _fake_world(backends), _FakeDeviceMode(device_type):
        for key, (function, table, *arguments) in cases.items():
            config = TrainerConfig.model_validate({"ranks": WORLD_SIZE} | table)
            try:
                runtime = config.backend.build(config, RankContext(rendezvous="unused"))
                runtime.requested_backend = backends[-1]
                results[key] = function(runtime, *arguments)
            except Exception:  # noqa: BLE001
                results[key] = CaseFailed(traceback.format_exc())
    return results
