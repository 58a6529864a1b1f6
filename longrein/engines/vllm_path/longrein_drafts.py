"""A worker extension for vLLM, whose updates from disk leave out the draft head. It runs in vLLM's environment."""

import json
from collections.abc import Iterator
from typing import Any

import safetensors
import torch

_SHARED_WITH_MODEL = ("embed_tokens.weight", "lm_head.weight")


class DraftExtension:
    """A method that `--worker-extension-cls` adds to each of vLLM's workers. `/collective_rpc` passes only strings.

    vLLM's own `/start_draft_weight_update` works only with its NCCL and IPC transfers. This takes the same steps as
    those, with tensors from a file.
    """

    vllm_config: Any
    device: torch.device
    get_draft_model: Any

    def longrein_reload_draft(self, path: str, prefix: str, copies: str) -> None:
        """Reload the draft head, whose tensors have this prefix, from the file whose weights the model has just taken.

        The draft shares the model's embedding and output matrix, and vLLM has every update send those to it too. So a
        file's copies of them, which `copies` maps to as JSON, are given the values of the originals.
        """
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        originals = {copy: original for original, copy in json.loads(copies).items()}

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            with safetensors.safe_open(path, "pt") as stored:
                for name in stored.offset_keys():
                    if name.startswith(prefix) or name.endswith(_SHARED_WITH_MODEL):
                        yield name, stored.get_tensor(originals.get(name, name))

        draft = self.get_draft_model()
        if draft is None:  # Only a pipeline's last stage has it.
            return
        with set_current_vllm_config(self.vllm_config):
            start_reload(draft)
            draft.load_weights(tensors())
            finish_reload(draft, self.vllm_config.speculative_config.draft_model_config, self.device)
