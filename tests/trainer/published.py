"""Tiny random checkpoints with the config, tensor names and dtypes that each family has on the Hugging Face hub.

`save_pretrained` gives other layouts: it splits Qwen3.5's experts, and it has no multi-token prediction (MTP) layer.
"""

import json

import safetensors.torch
import torch
import transformers

from longrein.models.files import ModelFiles
from longrein.weights.dequantize import dequantized
from tests.support.models import byte_tokenizer, write_tokenizer

SIZES = {
    "vocab_size": 352,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": 2,
}


def random_tensors(config):
    """Make the tensors of the config's architecture, under the names of its modules. A tied head is left out."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(settings)
    tensors = {name: (tensor + torch.randn_like(tensor) / 50).bfloat16() for name, tensor in model.state_dict().items()}
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    return tensors


def write_checkpoint(folder, config, tensors):
    write_tokenizer(folder, byte_tokenizer())
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def qwen2_config(tied):
    return SIZES | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "tie_word_embeddings": tied}


def qwen2_5(folder, tied=False):
    """As Qwen2.5-7B, or if tied as Qwen2.5-0.5B."""
    config = qwen2_config(tied)
    return write_checkpoint(folder, config, random_tensors(config))


def own_head_under_a_tied_config(folder):
    """As a fine-tune that untied the head and kept its base's config. transformers then leaves the two apart."""
    return write_checkpoint(folder, qwen2_config(tied=True), random_tensors(qwen2_config(tied=False)))


def seed_oss(folder):
    """As Seed-OSS-36B-Instruct."""
    config = SIZES | {
        "architectures": ["SeedOssForCausalLM"],
        "model_type": "seed_oss",
        "head_dim": 16,
        "attention_bias": True,
        "attention_out_bias": False,
        "attention_dropout": 0.1,
        "residual_dropout": 0.1,
        "tie_word_embeddings": False,
    }
    return write_checkpoint(folder, config, random_tensors(config))


def gpt_oss(folder):
    """As gpt-oss-20b, whose experts are in MXFP4. Returns the bf16 copy that a run gives its trainer."""
    config = SIZES | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "tie_word_embeddings": False,
    }
    tensors = random_tensors(config)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, [experts, outputs, inputs // 32], dtype=torch.uint8)
    write_checkpoint(folder, config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors)
    return dequantized(ModelFiles(folder)).folder


def qwen3_5_config(moe, tied):
    model_type = "qwen3_5_moe" if moe else "qwen3_5"
    text = SIZES | {
        "model_type": f"{model_type}_text",
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    }
    if tied:
        text["tie_word_embeddings"] = True
    if moe:
        del text["intermediate_size"]
        text |= {"num_experts": 4, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    vision = {
        "model_type": model_type,
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "num_position_embeddings": 4,
        "out_hidden_size": SIZES["hidden_size"],
        "patch_size": 2,
    }
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration" if moe else "Qwen3_5ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": tied,
    }


def with_mtp_layer(tensors):
    """Add Qwen's MTP layer, which is shaped as a layer of full attention."""
    width = SIZES["hidden_size"]
    layer = "model.language_model.layers.1."
    mtp = {name.replace(layer, "mtp.layers.0."): tensor.clone() for name, tensor in tensors.items() if layer in name}
    mtp["mtp.fc.weight"] = torch.randn(width, 2 * width).bfloat16()
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"mtp.{norm}.weight"] = torch.randn(width).bfloat16()
    return tensors | mtp


def qwen3_6(folder, moe=False):
    """As Qwen3.6-27B, or with `moe` as Qwen3.6-35B-A3B, in which each layer's experts are two tensors."""
    config = qwen3_5_config(moe, tied=False)
    return write_checkpoint(folder, config, with_mtp_layer(random_tensors(config)))


def qwen3_5(folder, moe=False, tied=False):
    """As Qwen3.5-27B, Qwen3.5-35B-A3B or Qwen3.5-0.8B. Some tensors are fp32, and the MTP layer's experts are apart."""
    config = qwen3_5_config(moe, tied)
    tensors = with_mtp_layer(random_tensors(config))
    for name in [name for name in tensors if name.endswith(("linear_attn.A_log", "linear_attn.norm.weight"))]:
        tensors[name] = tensors[name].float()
    if moe:
        experts = "mtp.layers.0.mlp.experts"
        gates, ups = tensors.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
        downs = tensors.pop(f"{experts}.down_proj")
        for part, matrices in {"gate_proj": gates, "up_proj": ups, "down_proj": downs}.items():
            tensors |= {f"{experts}.{number}.{part}.weight": matrix.clone() for number, matrix in enumerate(matrices)}
    return write_checkpoint(folder, config, tensors)


def gemma4_moe(folder):
    """As gemma-4-26B-A4B-it."""
    text = SIZES | {
        "model_type": "gemma4_text",
        "head_dim": 8,
        "global_head_dim": 16,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "patch_size": 2,
        "position_embedding_size": 4,
        "standardize": True,
    }
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": vision,
        "audio_config": None,
        "tie_word_embeddings": True,
    }
    return write_checkpoint(folder, config, random_tensors(config))
