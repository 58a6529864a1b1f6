"""Moving a model's state between its device and the host, so that an engine can have the device between steps."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from longrein.runtime.accelerator import release_cached_memory


@dataclass(frozen=True, kw_only=True)
class _MirroredStorage:
    """All the elements of one storage, as a flat tensor on the device and another on the host."""

    on_device: Tensor
    on_host: Tensor


class HostCopy:
    """The place on the host where one model's state waits while it is offloaded.

    What moves is each tensor's storage: it is copied out, shrunk to nothing, and later grown and filled again. The
    tensors stay the same objects, so the views that FSDP, Megatron's buffers and the optimizers hold of them stay
    valid. Nothing may read them in between, except through `readable`. The host's buffers are kept from step to step,
    because pinning memory is slow.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: dict[UntypedStorage, _MirroredStorage] = {}
        self._is_offloaded = False

    @torch.no_grad()
    def offload(self, tensors: Iterable[Tensor]) -> None:
        """Move the tensors to the host. Those that are there already, as under `cpu_offload`, are left alone."""
        assert not self._is_offloaded
        storages: dict[UntypedStorage, _MirroredStorage] = {}
        for tensor in map(_local, tensors):
            storage = tensor.untyped_storage()
            if tensor.device.type == self._device.type and storage not in storages:
                storages[storage] = self._storages.get(storage) or self._mirror(tensor)
        self._storages = storages
        for mirrored in storages.values():
            mirrored.on_host.copy_(mirrored.on_device, non_blocking=True)
        self._finish_copies()
        for storage in storages:
            storage.resize_(0)
        self._is_offloaded = True
        release_cached_memory(self._device)

    @torch.no_grad()
    def onload(self) -> None:
        """Move the tensors back to the device."""
        assert self._is_offloaded
        for storage, mirrored in self._storages.items():
            storage.resize_(mirrored.on_host.nbytes)
            mirrored.on_device.copy_(mirrored.on_host, non_blocking=True)
        self._finish_copies()
        self._is_offloaded = False

    def readable(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or if it is offloaded a view of its host copy, which holds until the next `offload`."""
        local = _local(tensor)
        mirrored = self._storages.get(local.untyped_storage()) if self._is_offloaded else None
        if mirrored is None:
            return tensor
        on_host = mirrored.on_host.view(local.dtype).as_strided(local.shape, local.stride(), local.storage_offset())
        if isinstance(tensor, DTensor):  # `from_local` would copy it to the mesh's device.
            return DTensor(on_host, tensor._spec, requires_grad=False)
        return on_host

    def _mirror(self, tensor: Tensor) -> _MirroredStorage:
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        on_host = torch.empty(elements, dtype=tensor.dtype, device="cpu", pin_memory=self._device.type != "cpu")
        return _MirroredStorage(on_device=tensor.detach().as_strided((elements,), (1,), 0), on_host=on_host)

    def _finish_copies(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor. `to_local` would make a view, which an empty storage does not allow."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
