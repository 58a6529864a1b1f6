"""Where each family's files keep its draft head, which is its layer for multi-token prediction (MTP)."""

from collections.abc import Mapping
from dataclasses import dataclass

import safetensors

from longrein.models.files import ModelFiles
from longrein.types.errors import LongreinError

_AFTER_THE_LAST_LAYER = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
_UNDER_MTP = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_FAMILIES = "DeepSeek-V3 and V3.2, GLM-4.5 to GLM-5, Qwen3-Next, Qwen3.5 and Qwen3.6"


@dataclass(frozen=True, kw_only=True)
class DraftLayout:
    """The names that a draft head's tensors have in a model's files."""

    prefix: str
    """What all the names begin with."""
    modules: Mapping[str, str]
    """For each module of a `DraftHead`, its name in the files after the prefix, with the dot that follows it."""
    copies: Mapping[str, str]
    """For each of the model's own tensors that the files store a second time with the head, the name of that copy."""
    shapes: Mapping[str, list[int]]
    """The shape of each tensor that the files have under the prefix. It is empty before the weights are fetched."""

    def stored_name(self, name: str) -> str:
        """Translate the name of one of a `DraftHead`'s tensors into its name in the files."""
        module = next(module for module in self.modules if name.startswith(module))
        return self.prefix + self.modules[module] + name.removeprefix(module)


def draft_layout(files: ModelFiles) -> DraftLayout:
    """Find a model's draft head, or refuse a model that has none. Its weights need not have been fetched."""
    model_type = files.text_config.get("model_type")
    prefix = _prefix_of(files)
    if prefix is None:
        raise no_draft_head(files, f"it is a {model_type}, and only those of {_FAMILIES} are supported")
    if _layer_count(files) != 1:
        raise no_draft_head(files, f"its config.json gives it {_layer_count(files)} MTP layers, and there must be one")

    if model_type in _UNDER_MTP:
        modules = {
            "embedding_norm.": "pre_fc_norm_embedding.",
            "hidden_norm.": "pre_fc_norm_hidden.",
            "projection.": "fc.",
            "layers.0.": "layers.0.",
            "norm.": "norm.",
        }
        copies = {}
    else:
        modules = {
            "embedding_norm.": "enorm.",
            "hidden_norm.": "hnorm.",
            "projection.": "eh_proj.",
            "layers.0.": "",
            "norm.": "shared_head.norm.",
        }
        copies = {
            "model.embed_tokens.weight": f"{prefix}embed_tokens.weight",
            "lm_head.weight": f"{prefix}shared_head.head.weight",
        }

    shapes = _stored_shapes(files, prefix)
    if files.has_weights and not shapes:
        raise LongreinError(
            f"{files.folder} has no draft head: its files have no tensors named {prefix}*. If a run has published "
            "these weights, it needs trainer.draft_head = true. Otherwise use a model that has kept its head, or "
            "remove trainer.draft_head and engine.draft_tokens."
        )
    stored_copies = {original: copy for original, copy in copies.items() if copy in shapes}
    return DraftLayout(prefix=prefix, modules=modules, copies=stored_copies, shapes=shapes)


def may_have_draft_head(files: ModelFiles) -> bool:
    """Say whether a model's config gives it a draft head of a known family, whatever its weights hold."""
    return _prefix_of(files) is not None and _layer_count(files) == 1


def has_draft_tensors(files: ModelFiles) -> bool:
    """Say whether a model's weights hold any tensor of a draft head."""
    prefix = _prefix_of(files)
    return prefix is not None and bool(_stored_shapes(files, prefix))


def no_draft_head(files: ModelFiles, reason: str) -> LongreinError:
    """Make the error for a model whose draft head is missing or cannot be used."""
    return LongreinError(
        f"{files.folder} has no draft head that can be used: {reason}. Use another model, or remove "
        "trainer.draft_head and engine.draft_tokens."
    )


def _prefix_of(files: ModelFiles) -> str | None:
    config = files.text_config
    if config.get("model_type") in _UNDER_MTP:
        return "mtp."
    if config.get("model_type") in _AFTER_THE_LAST_LAYER:
        return f"model.layers.{config['num_hidden_layers']}."
    return None


def _layer_count(files: ModelFiles) -> int:
    config = files.text_config
    key = "mtp_num_hidden_layers" if config["model_type"] in _UNDER_MTP else "num_nextn_predict_layers"
    count: int = config.get(key, 1)
    return count


def _stored_shapes(files: ModelFiles, prefix: str) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in files.weight_files():
        try:
            with safetensors.safe_open(path, "numpy") as stored:
                names = [name for name in stored.offset_keys() if name.startswith(prefix)]
                shapes |= {name: stored.get_slice(name).get_shape() for name in names}
        except safetensors.SafetensorError as error:
            raise LongreinError(f"{path} is damaged: {error}. Download or save the model again.") from error
    return shapes
