"""A model's draft head: one more layer, which guesses the model's next token before the model has computed it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from longrein.models.draft_layouts import draft_layout, no_draft_head
from longrein.models.files import ModelFiles
from longrein.models.quantization.formats import PACKED_SUFFIX

_EXPERT_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""For each tensor in which transformers stacks a layer's experts, the projections that it holds of each."""


class DraftHead(torch.nn.Module):
    """The layer for multi-token prediction of DeepSeek-V3 (arXiv:2412.19437), which GLM and Qwen have too.

    For each token it takes the token's embedding and the model's last hidden state at the token before. From those it
    predicts what the model will predict at the token itself. It has no embedding or output matrix of its own, and
    borrows the model's. A sequence's first token has no token before it, so the head's attention must leave it out.

    It has a transformers model's `config`, `layers` and `get_decoder`, so that it can be divided among ranks as one.
    """

    def __init__(self, model: Any, files: ModelFiles) -> None:
        """Build the head of a transformers model on the meta device, and refuse files whose head does not fit it."""
        super().__init__()
        self.layout = draft_layout(files)
        decoder = model.get_decoder()
        self.config = _with_one_more_layer(decoder.config)
        self._no_split_modules = model._no_split_modules
        width = self.config.hidden_size
        norm_class = type(decoder.norm)
        with torch.device("meta"):
            self.embedding_norm = norm_class(width, eps=self.config.rms_norm_eps)
            self.hidden_norm = norm_class(width, eps=self.config.rms_norm_eps)
            self.projection = torch.nn.Linear(2 * width, width, bias=False)
            layer = type(decoder.layers[-1])(self.config, decoder.config.num_hidden_layers)
            self.layers = torch.nn.ModuleList([layer])
            self.norm = norm_class(width, eps=self.config.rms_norm_eps)
        self.rotary = type(decoder.rotary_emb)(self.config)
        self.eval()
        for name, tensor in self.stored_tensors().items():
            is_packed = name + PACKED_SUFFIX in self.layout.shapes
            if not is_packed and self.layout.shapes.get(name) != list(tensor.shape):
                raise no_draft_head(files, f"its files lack {name} with the shape {list(tensor.shape)}")

    def forward(self, embeddings: Tensor, previous_states: Tensor, positions: Tensor, **attention: Any) -> Tensor:
        """Return the states from which the model's output matrix makes the head's logits.

        The tensors are [tokens, width], but for the [tokens] positions. `attention` goes to the layer.
        """
        joined = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(previous_states)], dim=1)
        hidden = self.projection(joined)[None]
        output = self.layers[0](hidden, position_embeddings=self.rotary(hidden, positions[None]), **attention)
        if isinstance(output, tuple):  # GLM-5's layer also returns the keys that its indexer has selected.
            output = output[0]
        states: Tensor = self.norm(output[0])
        return states

    def get_decoder(self) -> "DraftHead":
        """Return the module that has the `layers`."""
        return self

    def stored_tensors(self) -> dict[str, Tensor]:
        """Return views of all the head's tensors, under their names in the files."""
        return self.as_stored(self.state_dict())

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return views of some of the head's whole tensors, cut and named as the files have them."""
        views: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            expert_names = self.expert_names(name)
            if expert_names:
                for names, projection in zip(expert_names, tensor.chunk(len(expert_names), dim=1), strict=True):
                    views.update(zip(names, projection, strict=True))
            else:
                views[self.layout.stored_name(name)] = tensor
        return views

    def expert_names(self, name: str) -> list[list[str]]:
        """Return the name of each projection of each expert, if a tensor stacks experts that the files keep apart."""
        stored_name = self.layout.stored_name(name)
        module, _, stack = stored_name.rpartition(".")
        if stack not in _EXPERT_PROJECTIONS or stored_name in self.layout.shapes:
            return []
        experts = range(len(self.get_parameter(name)))
        return [
            [f"{module}.{expert}.{projection}.weight" for expert in experts]
            for projection in _EXPERT_PROJECTIONS[stack]
        ]


def _with_one_more_layer(model_config: Any) -> Any:
    """Return a config that describes the head's layer too, which has attention, and experts if the model has."""
    config = copy.deepcopy(model_config)
    config.num_hidden_layers += 1
    if getattr(config, "layer_types", None):
        attention_type = next(kind for kind in config.layer_types if kind != "linear_attention")
        config.layer_types = [*config.layer_types, attention_type]
    if getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = [*config.mlp_layer_types, "sparse"]
    if getattr(config, "indexer_types", None):
        config.indexer_types = [*config.indexer_types, "full"]
    return config
