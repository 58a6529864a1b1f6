"""Whether FSDP can train a model as the config says. The answer needs none of the model's weights."""

from longrein.models.adapters.base import ModelAdapter
from longrein.models.tree_attention import tree_unsupported_reason
from longrein.trainer.backends.fsdp.tensor_parallel import planned_blocks
from longrein.trainer.backends.torch_common.sparse_attention import SPARSE_LAYER_TYPES
from longrein.trainer.config import BackendConfig
from longrein.types.errors import LongreinError


def check_supported(family: ModelAdapter, config: BackendConfig) -> None:
    """Refuse a model that the config's parallelism does not fit. The model may be on the meta device."""
    no_tree_reason = tree_unsupported_reason(family.model, SPARSE_LAYER_TYPES)
    if config.context_parallel > 1 and no_tree_reason:
        raise LongreinError(f"{no_tree_reason}, so its tokens cannot be split. Set trainer.context_parallel = 1.")
    if config.tensor_parallel > 1:
        planned_blocks(family, config.tensor_parallel)
    if config.expert_parallel > 1 and not family.experts():
        raise LongreinError(
            f"{type(family.model).__name__} does not keep its experts in transformers' usual form, so they cannot be "
            "spread over ranks. Set trainer.expert_parallel = 1."
        )
