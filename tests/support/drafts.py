"""Models with a draft head, and transformers' own code for such a head as the reference."""

from unittest.mock import patch

import safetensors.torch
import torch
from transformers.modeling_layers import MtpModel

from tests.support.engines import read_weights
from tests.support.models import reference_model
from tests.trainer import published
from tests.trainer.families import TRAINED

WITH_HEAD = (
    *("DeepSeek-V3", "DeepSeek-V3.2", "GLM-4.5", "GLM-4.7-Flash", "GLM-5"),
    *("Qwen3-Next", "Qwen3.5", "Qwen3.5 MoE", "Qwen3.6", "Qwen3.6 MoE"),
)


def with_three_tokens(family, folder):
    """Write a model whose replies never end, and of which even a random head guesses a third."""
    with patch.dict(published.SIZES, vocab_size=3, eos_token_id=None, pad_token_id=None):
        return TRAINED[family].write(folder)


def two_versions(family, folder):
    """Write a model, and the same with noise on every tensor. Returns the two folders."""
    first = TRAINED[family].write(folder / "first")
    second = TRAINED[family].write(folder / "second")
    torch.manual_seed(1)
    weights = {name: tensor + torch.randn_like(tensor) / 20 for name, tensor in read_weights(second).items()}
    safetensors.torch.save_file({name: weights[name].bfloat16() for name in weights}, second / "model.safetensors")
    return first, second


class ReferenceHead:
    """A model and its head in plain transformers, which run one whole sequence at a time."""

    def __init__(self, folder):
        self.model = reference_model(folder).requires_grad_(False)
        config = self.model.config
        # transformers knows only where the full-size DeepSeek-V3 and GLM-4.5 have their heads.
        self.model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\."]
        config.num_mtp_layers = 1
        for key in ("layer_types", "mlp_layer_types"):
            if getattr(config, key, None):
                setattr(config, f"mtp_{key}", getattr(config, key)[-1:])
        self.mtp = MtpModel.from_pretrained(self.model).eval()
        if config.model_type == "glm_moe_dsa":  # Its layer also returns the keys that it selected.
            self.mtp.layers[0].mtp_block.register_forward_hook(lambda _, __, output: output[0])

    def model_states(self, ids):
        return self.model.base_model(torch.tensor([ids])).last_hidden_state[0]

    def head_states(self, ids, previous_states):
        """Return the head's state at each token but the first."""
        positions = torch.arange(1, len(ids))[None]
        return self.mtp.forward_layer(0, previous_states[None], positions, None, torch.tensor([ids[1:]]))[0]

    @torch.no_grad()
    def guesses(self, ids, count):
        """Guess the tokens after `ids`, as SGLang and vLLM do: the head goes on from its own last state."""
        ids = list(ids)
        states = self.model_states(ids)[:-1]
        for _ in range(count):
            last = self.head_states(ids, states)[-1:]
            states = torch.cat([states, last])
            ids.append(int(self.model.lm_head(last).argmax()))
        return ids[len(ids) - count :]
