"""Filling a pipeline stage with this rank's part of the model's files."""

from collections.abc import Mapping
from typing import Any

from megatron.core import parallel_state

from longrein.models.tree_attention import SCALAR_HEAD
from longrein.trainer.backends.megatron.parameters import LocalParameter, ParameterSpec
from longrein.trainer.backends.megatron.stage import PipelineStage
from longrein.trainer.backends.megatron.stored_model import StoredModel


def load_stage(stage: PipelineStage, specs: Mapping[str, ParameterSpec], stored: StoredModel) -> list[LocalParameter]:
    """Fill a stage, and return its parameters. `specs` describes the whole model's, by name."""
    parameters = []
    for name, tensor in stage.parameters_by_name():
        is_second_copy = not stage.pre_process and name.endswith("embed_tokens.weight")
        parameter = _place(specs[name.replace(".default.", ".")], tensor, is_second_copy=is_second_copy)
        stored.read_initial_values(parameter, tensor.data)
        tensor.data.copy_(tensor.data.bfloat16())
        parameters.append(parameter)
    return parameters


def _place(spec: ParameterSpec, tensor: Any, *, is_second_copy: bool) -> LocalParameter:
    """Find which part a tensor is, and mark it so that Megatron adds its gradient over the right ranks."""
    ranks = parallel_state.get_tensor_model_parallel_group()
    if spec.is_routed_experts:
        ranks = parallel_state.get_expert_model_parallel_group()
    assert spec.part_shape(ranks.size()) == list(tensor.shape), spec
    is_split = spec.split_dim is not None
    tensor.allreduce = not spec.is_routed_experts
    # A tensor that is not split meets only this rank's nodes, or only its heads. The scalar head meets all.
    tensor.sequence_parallel = not is_split and spec.name != SCALAR_HEAD
    return LocalParameter(
        spec=spec,
        tensor=tensor,
        part=ranks.rank() if is_split else 0,
        parts=ranks.size() if is_split else 1,
        is_duplicate=is_second_copy or (not is_split and ranks.rank() > 0),
    )
