"""This rank's stage of a pipeline: transformers' own layers, divided among the ranks, in a form that Megatron runs."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from longrein.models.adapters.base import ModelAdapter
from longrein.trainer.backends.base import Head
from longrein.trainer.backends.fsdp.draft import SharedMatrices
from longrein.trainer.backends.megatron.config import stage_layers
from longrein.trainer.backends.megatron.experts import split_experts
from longrein.trainer.backends.megatron.tensor_parallel import embed, split_layer, split_vocabulary
from longrein.trainer.backends.torch_common import attention
from longrein.trainer.backends.torch_common.logprobs import token_scores_across
from longrein.trainer.backends.torch_common.micro_batches import MicroBatch
from longrein.trainer.backends.torch_common.pretrained import set_tensor
from longrein.trainer.backends.torch_common.routing import RoutingReplay
from longrein.trainer.backends.torch_common.sparse_attention import use_sparse_tree_attention


class PipelineStage(torch.nn.Module):
    """Some of a model's layers, with the embedding on the first stage and the head on the last.

    Megatron's schedules and DDP use `config`, `model_type`, `pre_process`, `set_input_tensor` and the two members
    that speak of a shared embedding.
    """

    model_type = ModelType.encoder_or_decoder

    def __init__(self, family: ModelAdapter, config: TransformerConfig, head: Head, *, recompute: bool) -> None:
        """Take this rank's share of the family's model, which is on the meta device and is changed in place."""
        super().__init__()
        hf_model = family.model
        hf_model.set_attn_implementation(attention.NAME)
        decoder = hf_model.get_decoder()
        self.config = config
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.post_process = parallel_state.is_pipeline_last_stage()
        self.share_embeddings_and_output_weights = (
            head == "tokens" and hf_model.lm_head.weight is decoder.embed_tokens.weight
        )
        self._head = head
        self._recompute = recompute
        self._vocabulary = decoder.config.vocab_size
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        self._received: Tensor | None = None

        stages = stage_layers(decoder.config.to_dict(), config.pipeline_model_parallel_size)
        self._layer_numbers = stages[parallel_state.get_pipeline_model_parallel_rank()]
        for number in self._layer_numbers:
            decoder.layers[number] = split_layer(decoder.layers[number], number, decoder.config)
            if hasattr(decoder.layers[number].mlp, "experts"):
                split_experts(decoder.layers[number].mlp.experts, config)
        self.layers = torch.nn.ModuleList(decoder.layers[number] for number in self._layer_numbers)
        use_sparse_tree_attention(self.layers)
        self._replays = {
            router.layer: RoutingReplay(router, sequence_rank=self._tensor_group.rank()) for router in family.routers()
        }
        self.rotary = decoder.rotary_emb

        if self.pre_process or (self.post_process and self.share_embeddings_and_output_weights):
            self.embedding = decoder.embed_tokens
            split_vocabulary(self.embedding)
        if self.post_process:
            self.norm = decoder.norm
            if head == "scalar":
                self.head = hf_model.score
            elif not self.share_embeddings_and_output_weights:
                self.head = hf_model.lm_head
                split_vocabulary(self.head)
        self._paths = {module: path for path, module in hf_model.named_modules()}

    def allocate(self, device: torch.device) -> None:
        """Move the stage to its device. Its parameters get memory there, with no values yet."""
        for name, parameter in list(self.named_parameters()):
            memory = torch.empty(parameter.shape, dtype=self.config.params_dtype, device=device)
            set_tensor(self, name, torch.nn.Parameter(memory, parameter.requires_grad))
        self.to(device)
        if self.share_embeddings_and_output_weights and self.pre_process != self.post_process:
            # Megatron then gives it a bucket of its own, which the first stage and the last divide alike.
            self.embedding.weight.shared_embedding = True

    def parameters_by_name(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the stage's parameters under their names in the whole model."""
        for child in self.children():
            for module in self.layers if child is self.layers else [child]:
                yield from module.named_parameters(self._paths[module])

    def shared_embedding_or_output_weight(self) -> Tensor:
        """Return the embedding that is also the head."""
        weight: Tensor = self.embedding.weight
        return weight

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Take the hidden states that the stage before has sent."""
        [self._received] = received

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        """Run the stage's layers. The result is [nodes, 1, width], and each rank that splits them has one run of it."""
        hidden = embed(self.embedding, micro_batch.tokens[0]) if self._received is None else self._received[:, 0]
        self._received = None
        hidden = hidden[None]
        inputs: dict[str, Any] = {
            "position_embeddings": self.rotary(hidden, micro_batch.position_ids),
            "attention_mask": None,
            "tree": micro_batch.attention,
            "recurrence": micro_batch.recurrence,
        }
        for number, layer in zip(self._layer_numbers, self.layers, strict=True):
            run_layer = functools.partial(self._run_layer, layer, number, micro_batch, inputs.copy())
            output = checkpoint(run_layer, hidden, use_reentrant=False) if self._recompute else run_layer(hidden)
            if isinstance(output, tuple):  # GLM-5 hands on the keys that a layer's indexer has selected.
                hidden, inputs["prev_topk_indices"] = output
            else:
                hidden = output
        return hidden[0, :, None]

    def last_states(self, hidden: Tensor) -> Tensor:
        """Turn the last stage's result into the [nodes, width] states that the head takes, whole on each rank."""
        hidden = self.norm(hidden)
        if self._tensor_group.size() > 1:
            # A rank's part of the vocabulary gives only part of the gradient.
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=self._head == "tokens")
        return hidden[:, 0]

    def scores(self, states: Tensor, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Turn the `last_states` into the scores and entropies of the targets."""
        hidden = states[micro_batch.positions]
        if self._head == "scalar":
            values = hidden.float() @ self.head.weight[0].float()
            return values, torch.zeros_like(values)
        weight = self.embedding.weight if self.share_embeddings_and_output_weights else self.head.weight
        first_token = self._tensor_group.rank() * len(weight)
        unpadded = weight[: self._vocabulary - first_token]
        tokens = micro_batch.target_tokens - first_token
        return token_scores_across(self._tensor_group, hidden, unpadded, tokens, micro_batch.temperatures)

    def shared_matrices(self) -> SharedMatrices | None:
        """Give each rank of the last stage the whole embedding and head, for a draft head. Every rank calls this."""
        if self.share_embeddings_and_output_weights:
            if not self.post_process:
                return None
            whole = self._whole_vocabulary(self.embedding.weight)
            return SharedMatrices(embedding=whole, output=whole)
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        if not self.post_process:
            if self.pre_process:
                dist.send(self.embedding.weight.detach(), group=pipeline, group_dst=pipeline.size() - 1)
            return None
        if self.pre_process:
            embedding = self.embedding.weight
        else:
            embedding = torch.empty_like(self.head.weight)
            dist.recv(embedding, group=pipeline, group_src=0)
        return SharedMatrices(
            embedding=self._whole_vocabulary(embedding), output=self._whole_vocabulary(self.head.weight)
        )

    def _whole_vocabulary(self, rows: Tensor) -> Tensor:
        if self._tensor_group.size() == 1:
            return rows
        whole = rows.new_empty(self._tensor_group.size() * len(rows), rows.shape[1])
        dist.all_gather(list(whole.chunk(self._tensor_group.size())), rows.detach(), self._tensor_group)
        return whole[: self._vocabulary]

    def _run_layer(
        self, layer: Any, number: int, micro_batch: MicroBatch, inputs: dict[str, Any], hidden: Tensor
    ) -> Any:
        """Tell a layer's router of its micro-batch each time that it runs, since a pipeline has several under way."""
        if number in self._replays:
            self._replays[number].routing = micro_batch.routing
        return layer(hidden, **inputs)
