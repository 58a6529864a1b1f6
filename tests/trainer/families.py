"""What each family of models can do. The tests check every cell, and docs/reference/models.md shows the same rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.trainer import published

TREE = "tree"
SEQUENCE = "sequence"
REFUSED = "refused"
ATTENTION = "attention"
MLPS = "MLPs"
EXPERTS = "experts"
DENSE = (ATTENTION, MLPS)
MIXTURE = (ATTENTION, MLPS, EXPERTS)
MTP_LAYER = r"model\.layers\.3\."


@dataclass(frozen=True, kw_only=True)
class Family:
    """One row of the table."""

    name: str
    model_type: str
    write: Callable[[Path], Path]
    """Writes a tiny checkpoint in the published layout, and returns the folder to train from."""
    fsdp: str = TREE
    tensor_parallel: tuple[str, ...] = DENSE
    """What FSDP's tensor parallelism splits. MLPs include shared experts."""
    megatron: bool = False
    engine: bool = True
    """Whether the built-in engine serves it."""
    left_out: str | None = None
    """A pattern for the checkpoint's tensors that the trainer does not publish."""

    @property
    def has_experts(self):
        return EXPERTS in self.tensor_parallel


ROWS = [
    Family(name="Llama 3", model_type="llama", write=published.llama, megatron=True),
    Family(
        name="Llama 4",
        model_type="llama4",
        write=published.llama4,
        fsdp=SEQUENCE,
        tensor_parallel=MIXTURE,
        engine=False,
    ),
    Family(name="Qwen2.5", model_type="qwen2", write=published.qwen2_5, megatron=True),
    Family(name="Qwen3", model_type="qwen3", write=published.qwen3, megatron=True),
    Family(
        name="Qwen3 MoE",
        model_type="qwen3_moe",
        write=partial(published.qwen3, moe=True),
        megatron=True,
        tensor_parallel=(ATTENTION, EXPERTS),
    ),
    Family(name="Qwen3-Next", model_type="qwen3_next", write=published.qwen3_next, tensor_parallel=MIXTURE),
    Family(name="Qwen3-VL", model_type="qwen3_vl", write=published.qwen3_vl),
    Family(
        name="Qwen3-VL MoE",
        model_type="qwen3_vl_moe",
        write=partial(published.qwen3_vl, moe=True),
        fsdp=REFUSED,
        tensor_parallel=(),
        engine=False,
    ),
    Family(name="Qwen3.5", model_type="qwen3_5", write=published.qwen3_5, megatron=True),
    Family(
        name="Qwen3.5 MoE",
        model_type="qwen3_5_moe",
        write=partial(published.qwen3_5, moe=True),
        megatron=True,
        tensor_parallel=MIXTURE,
    ),
    Family(name="Qwen3.6", model_type="qwen3_5", write=published.qwen3_6, megatron=True),
    Family(
        name="Qwen3.6 MoE",
        model_type="qwen3_5_moe",
        write=partial(published.qwen3_6, moe=True),
        megatron=True,
        tensor_parallel=MIXTURE,
    ),
    Family(
        name="gpt-oss",
        model_type="gpt_oss",
        write=published.gpt_oss,
        megatron=True,
        tensor_parallel=(ATTENTION, EXPERTS),
    ),
    Family(
        name="GLM-4.5",
        model_type="glm4_moe",
        write=published.glm4_5,
        megatron=True,
        tensor_parallel=MIXTURE,
        left_out=MTP_LAYER,
    ),
    Family(
        name="GLM-4.7-Flash",
        model_type="glm4_moe_lite",
        write=published.glm4_7_flash,
        megatron=True,
        tensor_parallel=MIXTURE,
        left_out=MTP_LAYER,
    ),
    Family(
        name="GLM-5",
        model_type="glm_moe_dsa",
        write=published.glm5,
        megatron=True,
        tensor_parallel=MIXTURE,
        engine=False,
        left_out=MTP_LAYER,
    ),
    Family(
        name="DeepSeek-V3",
        model_type="deepseek_v3",
        write=published.deepseek_v3,
        megatron=True,
        tensor_parallel=MIXTURE,
        left_out=MTP_LAYER,
    ),
    Family(
        name="DeepSeek-V3.2",
        model_type="deepseek_v32",
        write=published.deepseek_v3_2,
        megatron=True,
        tensor_parallel=MIXTURE,
        engine=False,
        left_out=MTP_LAYER,
    ),
    Family(
        name="Kimi K2",
        model_type="kimi_k2",
        write=published.kimi_k2,
        megatron=True,
        tensor_parallel=MIXTURE,
        left_out=r".*\.inv_freq",
    ),
    Family(name="Kimi K2.5", model_type="kimi_k25", write=published.kimi_k2_5, megatron=True, tensor_parallel=MIXTURE),
    Family(name="Mistral 3", model_type="mistral3", write=published.mistral3),
    Family(name="Gemma 3", model_type="gemma3", write=published.gemma3),
    Family(name="Gemma 3 1B", model_type="gemma3_text", write=published.gemma3_text),
    Family(name="Gemma 4", model_type="gemma4", write=published.gemma4),
    Family(name="Gemma 4 MoE", model_type="gemma4", write=published.gemma4_moe, tensor_parallel=MIXTURE),
    Family(name="Gemma 4 E sizes", model_type="gemma4", write=published.gemma4_e),
    Family(name="Gemma 4 12B", model_type="gemma4_unified", write=published.gemma4_unified),
    Family(name="Nemotron-H", model_type="nemotron_h", write=published.nemotron_h, tensor_parallel=(ATTENTION,)),
    Family(
        name="Nemotron 3", model_type="nemotron_h", write=published.nemotron_3, tensor_parallel=(ATTENTION, EXPERTS)
    ),
    Family(name="Seed-OSS", model_type="seed_oss", write=published.seed_oss),
    Family(name="MiniMax-M2", model_type="minimax_m2", write=published.minimax_m2, tensor_parallel=(EXPERTS,)),
]
FAMILIES = {family.name: family for family in ROWS}
TRAINED = {name: family for name, family in FAMILIES.items() if family.fsdp != REFUSED}


def table_lines():
    headings = ["family", "`model_type`", "FSDP", "tensor parallel", "expert parallel", "Megatron", "built-in engine"]
    lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    for family in ROWS:
        cells = [
            family.name,
            f"`{family.model_type}`",
            family.fsdp,
            ", ".join(family.tensor_parallel),
            "yes" if family.has_experts else "",
            TREE if family.megatron else REFUSED,
            "yes" if family.engine else REFUSED,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines
