"""Writing a trainer's broadcasts straight into the built-in engine's parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from longrein.engines.vllm_path.longrein_collective import receive_bucket
from longrein.types.errors import LongreinError


class BroadcastSession:
    """One version on its way into a paused engine, from `/begin_weight_update` to `/end_weight_update`."""

    def __init__(self, views: Mapping[str, Tensor], device: torch.device) -> None:
        """`views` has, for each tensor of the model's file, the part of the parameters in which its values lie."""
        self._views = views
        self._device = device
        self._unwritten = {view.data_ptr(): name for name, view in views.items()}  # A tied head has two names.

    def receive(self, group: Any, bucket: dict[str, Any]) -> None:
        """Take one broadcast. A tensor that the model does not use, such as a vision tower's, is passed over."""
        for name, tensor in receive_bucket(group, bucket, self._device):
            view = self._views.get(name)
            if view is not None and view.shape == tensor.shape:
                view.copy_(tensor)
                self._unwritten.pop(view.data_ptr(), None)

    def check_whole(self) -> None:
        """Fail unless every parameter has been written."""
        if self._unwritten:
            raise LongreinError(
                f"The trainer did not send {min(self._unwritten.values())} in the form in which the built-in engine "
                'holds it. Use trainer.weight_sync = "delta".'
            )
