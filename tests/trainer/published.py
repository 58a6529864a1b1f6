"""Tiny random checkpoints with the config, tensor names and dtypes that each family has on the Hugging Face hub.

`save_pretrained` gives other layouts: it splits Qwen3.5's experts, and it has no multi-token prediction (MTP) layer.
Each builder takes a folder, and returns the one to train from, which for a quantized model is its bf16 copy.
"""

import base64
import json
import os
import re
from unittest.mock import patch

import safetensors.torch
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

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
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def random_tensors(config):
    """Make the tensors of the config's architecture, under the names of its modules. A tied head is left out."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(settings)
    tensors = {name: (tensor + torch.randn_like(tensor) / 50).bfloat16() for name, tensor in model.state_dict().items()}
    if settings.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


def renamed(tensors, replacements):
    """Apply each replacement of a pattern to the names, in order."""
    for pattern, replacement in replacements.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def in_fp32(tensors, *endings):
    return {name: tensor.float() if name.endswith(endings) else tensor for name, tensor in tensors.items()}


def with_experts_apart(tensors, under=""):
    """Give each expert its own matrices, in the layers whose names start with `under`."""
    result = {}
    for name, tensor in tensors.items():
        experts, _, kind = name.rpartition(".")
        if not (experts.endswith(".experts") and name.startswith(under)):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for part, matrices in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
            result |= {f"{experts}.{number}.{part}.weight": matrix.clone() for number, matrix in enumerate(matrices)}
    return result


def in_fp8(tensors):
    """Quantize the projections of attention and of the MLPs, none of which fills more than one block."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if re.search(r"(self_attn|mlp|experts)\..*(_proj|_mqa|\.w\w+)\.weight$", name) and "weights_proj" not in name:
            scale = tensor.float().abs().max() / 448
            result[name] = (tensor.float() / scale).to(torch.float8_e4m3fn)
            result[f"{name}_scale_inv"] = scale.view(1, 1)
    return result


def write_checkpoint(folder, config, tensors):
    write_tokenizer(folder, byte_tokenizer())
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def bf16_copy(folder):
    """Convert a quantized checkpoint as a run does, into a cache inside its own folder."""
    with patch.dict(os.environ, LONGREIN_CACHE=str(folder / "cache")):
        return dequantized(ModelFiles(folder)).folder


def config_of(architecture, model_type, **settings):
    return SIZES | {"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": False} | settings


def llama(folder):
    """As Llama-3.1-8B-Instruct."""
    factors = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling = factors | {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    config = config_of("LlamaForCausalLM", "llama", rope_theta=500000.0, rope_scaling=scaling)
    return write_checkpoint(folder, config, random_tensors(config))


def llama4(folder):
    """As Llama-4-Maverick, in which every other layer has experts, with Scout's norm of queries and keys."""
    text = SIZES | {
        "model_type": "llama4_text",
        "num_hidden_layers": 4,
        "head_dim": 8,
        "intermediate_size": 16,
        "intermediate_size_mlp": 64,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "attention_chunk_size": 16,
        "floor_scale": 16,
        "use_qk_norm": True,
        "rope_theta": 500000.0,
    }
    vision = {
        "model_type": "llama4_vision_model",
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
        **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16),
    }
    config = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
    config |= {"text_config": text, "vision_config": vision}
    return write_checkpoint(folder, config, random_tensors(config))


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
    return bf16_copy(folder)


QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
LINEAR_ATTENTION = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def qwen3(folder, moe=False):
    """As Qwen3-8B, or with `moe` as Qwen3-30B-A3B."""
    config = config_of("Qwen3ForCausalLM", "qwen3", head_dim=16)
    if moe:
        config = config_of("Qwen3MoeForCausalLM", "qwen3_moe", head_dim=16, **QWEN_EXPERTS)
    return write_checkpoint(folder, config, with_experts_apart(random_tensors(config)))


def qwen3_next(folder):
    """As Qwen3-Next-80B-A3B-Instruct."""
    config = config_of("Qwen3NextForCausalLM", "qwen3_next", **QWEN_EXPERTS, **LINEAR_ATTENTION)
    config |= {"head_dim": 32, "partial_rotary_factor": 0.25, "rope_theta": 10_000_000}
    config |= {"full_attention_interval": 2, "shared_expert_intermediate_size": 16}
    tensors = with_mtp_layer(random_tensors(config), "model.layers.1.")
    return write_checkpoint(folder, config, with_experts_apart(tensors))


def qwen_vision_config(model_type):
    return {
        "model_type": model_type,
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "num_position_embeddings": 4,
        "out_hidden_size": SIZES["hidden_size"],
        "patch_size": 2,
    }


def qwen3_vl(folder, moe=False):
    """As Qwen3-VL-8B-Instruct, or with `moe` as Qwen3-VL-30B-A3B-Instruct, whose fused experts are transposed."""
    model_type = "qwen3_vl_moe" if moe else "qwen3_vl"
    scaling = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
    text = SIZES | {"model_type": f"{model_type}_text", "head_dim": 16, "rope_scaling": scaling}
    config = {
        "architectures": ["Qwen3VLMoeForConditionalGeneration" if moe else "Qwen3VLForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text | QWEN_EXPERTS if moe else text,
        "vision_config": qwen_vision_config(model_type) | {"deepstack_visual_indexes": [0]},
        "tie_word_embeddings": False,
    }
    tensors = random_tensors(config)
    tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    return write_checkpoint(folder, config, tensors)


def qwen3_5_config(moe, tied):
    model_type = "qwen3_5_moe" if moe else "qwen3_5"
    text = SIZES | {
        "model_type": f"{model_type}_text",
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        **LINEAR_ATTENTION,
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
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration" if moe else "Qwen3_5ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        "vision_config": qwen_vision_config(model_type),
        "tie_word_embeddings": tied,
    }


def with_mtp_layer(tensors, layer="model.language_model.layers.1."):
    """Add Qwen's MTP layer, which is shaped as a layer of full attention."""
    width = SIZES["hidden_size"]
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
    tensors = in_fp32(with_mtp_layer(random_tensors(config)), "linear_attn.A_log", "linear_attn.norm.weight")
    return write_checkpoint(folder, config, with_experts_apart(tensors, under="mtp."))


DEEPSEEK_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
}
LATENT_ATTENTION = {
    "num_key_value_heads": SIZES["num_attention_heads"],
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 16}
"""With few heads, many scores are zero, and the top-k breaks those ties differently from one shape to another."""
YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
REMOTE_DEEPSEEK = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}


def deepseek_tensors(config):
    """Make the tensors of a mixture that is laid out as DeepSeek-V3 is. Any MTP layer is numbered after the last."""
    tensors = random_tensors(config)
    if config["num_nextn_predict_layers"]:
        width = config["hidden_size"]
        last = f"model.layers.{config['num_hidden_layers'] - 1}."
        mtp = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
        mtp |= {f"{norm}.weight": torch.randn(width).bfloat16() for norm in ("enorm", "hnorm", "shared_head.norm")}
        mtp["eh_proj.weight"] = torch.randn(width, 2 * width).bfloat16()
        mtp["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        mtp["shared_head.head.weight"] = tensors["lm_head.weight"]
        tensors |= {f"model.layers.{config['num_hidden_layers']}.{name}": mtp[name].clone() for name in mtp}
    return with_experts_apart(in_fp32(tensors, "e_score_correction_bias"))


def deepseek_config(architecture, model_type):
    config = config_of(architecture, model_type, **DEEPSEEK_EXPERTS | LATENT_ATTENTION)
    return config | {"rope_theta": 10000, "rope_scaling": YARN, "scoring_func": "sigmoid", "moe_layer_freq": 1}


def deepseek_v3(folder):
    """As DeepSeek-V3, which is in FP8, and which chooses experts from some groups only."""
    config = deepseek_config("DeepseekV3ForCausalLM", "deepseek_v3") | {"n_group": 2, "auto_map": REMOTE_DEEPSEEK}
    write_checkpoint(folder, config | {"quantization_config": FP8}, in_fp8(deepseek_tensors(config)))
    return bf16_copy(folder)


def deepseek_v3_2(folder):
    """As DeepSeek-V3.2, in which an indexer chooses the keys that each query attends to."""
    config = deepseek_config("DeepseekV32ForCausalLM", "deepseek_v32") | INDEXER | {"n_group": 2}
    write_checkpoint(folder, config | {"quantization_config": FP8}, in_fp8(deepseek_tensors(config)))
    return bf16_copy(folder)


def glm4_5(folder):
    """As GLM-4.5 and GLM-4.7."""
    config = config_of("Glm4MoeForCausalLM", "glm4_moe", **DEEPSEEK_EXPERTS)
    config |= {"head_dim": 16, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True}
    return write_checkpoint(folder, config, deepseek_tensors(config))


def glm4_7_flash(folder):
    """As GLM-4.7-Flash."""
    config = config_of("Glm4MoeLiteForCausalLM", "glm4_moe_lite", **DEEPSEEK_EXPERTS | LATENT_ATTENTION)
    config |= {"v_head_dim": 24, "rope_theta": 1_000_000}
    return write_checkpoint(folder, config, deepseek_tensors(config))


def glm5(folder):
    """As GLM-5."""
    config = config_of("GlmMoeDsaForCausalLM", "glm_moe_dsa", **DEEPSEEK_EXPERTS | LATENT_ATTENTION | INDEXER)
    config |= {"head_dim": 8, "qk_head_dim": 24, "v_head_dim": 24}
    config |= {"rope_interleave": True, "indexer_rope_interleave": True}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 1_000_000}
    return write_checkpoint(folder, config, deepseek_tensors(config))


def kimi_config():
    """Return the language model's config, under the `model_type` that transformers knows."""
    config = deepseek_config("DeepseekV3ForCausalLM", "deepseek_v3")
    return config | {"num_nextn_predict_layers": 0, "auto_map": REMOTE_DEEPSEEK, "vocab_size": 608}


def write_kimi(folder, config, tensors):
    """Write a checkpoint whose tokenizer is tiktoken's vocabulary and remote code, with no tokenizer.json."""
    write_checkpoint(folder, config, tensors)
    (folder / "tokenizer.json").unlink()
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = byte_tokenizer(special=()).get_vocab()
    lines = [f"{base64.b64encode(bytes(map(byte_of.get, token))).decode()} {vocabulary[token]}" for token in vocabulary]
    (folder / "tiktoken.model").write_text("\n".join(sorted(lines, key=lambda line: int(line.split()[1]))) + "\n")
    controls = {0: ("[BOS]", True), 2: ("<|im_end|>", True), 3: ("<|im_start|>", True), 11: ("<think>", False)}
    named = {len(vocabulary) + at: {"content": text, "special": special} for at, (text, special) in controls.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": named}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return bf16_copy(folder)


def kimi_k2(folder):
    """As Kimi-K2-Instruct, which is in FP8, and stores each layer's rotary frequencies."""
    config = kimi_config()
    tensors = in_fp8(deepseek_tensors(config))
    for layer in range(config["num_hidden_layers"]):
        tensors[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = torch.rand(4).bfloat16()
    return write_kimi(folder, config | {"model_type": "kimi_k2", "quantization_config": FP8}, tensors)


def kimi_k2_5(folder):
    """As Kimi-K2.5, whose routed experts are in INT4, and whose vision tower has names that only its own code knows."""
    tensors = {f"language_model.{name}": tensor for name, tensor in deepseek_tensors(kimi_config()).items()}
    for name in [name for name in tensors if ".experts." in name]:
        rows, columns = tensors.pop(name).shape
        tensors[f"{name}_packed"] = torch.randint(-(2**31), 2**31, [rows, columns // 8]).int()
        tensors[f"{name}_scale"] = (0.02 + torch.rand(rows, columns // 32) / 100).bfloat16()
        tensors[f"{name}_shape"] = torch.tensor([rows, columns]).int()
    towers = {
        "vision_tower.patch_embed.proj.weight": (16, 3, 2, 2),
        "vision_tower.encoder.blocks.0.wqkv.weight": (48, 16),
        "vision_tower.encoder.final_layernorm.weight": (16,),
        "mm_projector.pre_norm.weight": (16,),
        "mm_projector.proj.2.weight": (32, 64),
    }
    tensors |= {name: torch.randn(shape).bfloat16() for name, shape in towers.items()}
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32, "actorder": None}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "auto_map": {"AutoConfig": "configuration_kimi_k25.KimiK25Config"},
        "text_config": kimi_config() | {"model_type": "kimi_k2", "quantization_config": scheme},
        "vision_config": {"vt_hidden_size": 16, "vt_num_hidden_layers": 1, "patch_size": 2},
        "tie_word_embeddings": False,
    }
    return write_kimi(folder, config, tensors)


def minimax_m2(folder):
    """As MiniMax-M2.5, which is in FP8. It has no tensors for the MTP layers that its config names."""
    config = config_of("MiniMaxM2ForCausalLM", "minimax_m2", head_dim=16, rotary_dim=8, intermediate_size=16)
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2, "use_mtp": True, "num_mtp_modules": 3}
    tensors = in_fp32(with_experts_apart(random_tensors(config)), "gate.weight", "e_score_correction_bias")
    names = {r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    write_checkpoint(folder, config | {"quantization_config": FP8}, in_fp8(renamed(tensors, names)))
    return bf16_copy(folder)


def nemotron(folder, pattern, **settings):
    config = config_of("NemotronHForCausalLM", "nemotron_h", hybrid_override_pattern=pattern, **settings)
    config |= {"num_hidden_layers": len(pattern), "head_dim": 8, "mlp_hidden_act": "relu2"}
    config |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16}
    config["auto_map"] = {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}
    tensors = in_fp32(with_experts_apart(random_tensors(config)), "e_score_correction_bias")
    return write_checkpoint(folder, config, renamed(tensors, {r"^model\.": "backbone."}))


def nemotron_h(folder):
    """As Nemotron-H-56B, in which a layer is Mamba-2, attention or an MLP."""
    return nemotron(folder, "M-M*-")


def nemotron_3(folder):
    """As NVIDIA-Nemotron-3-Nano-30B-A3B, which has experts with no gate in place of the MLPs."""
    sizes = {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 32}
    return nemotron(folder, "MEM*E", n_routed_experts=4, num_experts_per_tok=2, routed_scaling_factor=2.5, **sizes)


AS_LLAVA = {r"^model\.language_model": "language_model.model", "^lm_head": "language_model.lm_head", r"^model\.": ""}
SMALL_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
}


def mistral3(folder):
    """As Ministral-3-8B-Instruct-2512-BF16, which scales a query by its position."""
    rope = YARN | {"rope_theta": 1e6, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
    text = SIZES | {"model_type": "ministral3", "head_dim": 8, "rope_parameters": rope, "max_position_embeddings": 512}
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": text,
        "vision_config": SMALL_TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8},
        "image_token_index": 10,
        "tie_word_embeddings": False,
    }
    return write_checkpoint(folder, config, renamed(random_tensors(config), AS_LLAVA))


GEMMA3 = SIZES | {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 8, "sliding_window_pattern": 2}


def gemma3_text(folder):
    """As gemma-3-1b-it."""
    config = GEMMA3 | {"architectures": ["Gemma3ForCausalLM"]}
    return write_checkpoint(folder, config, random_tensors(config))


def gemma3(folder):
    """As gemma-3-27b-it."""
    vision = SMALL_TOWER | {"model_type": "siglip_vision_model", "image_size": 8, "vision_use_head": False}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": vision,
        "mm_tokens_per_image": 4,
    }
    names = AS_LLAVA | {r"^vision_tower\.": "vision_tower.vision_model."}
    return write_checkpoint(folder, config, renamed(random_tensors(config), names))


GEMMA4 = SIZES | {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}


def gemma4_config(text):
    vision = SMALL_TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 8}
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": vision | {"position_embedding_size": 4, "standardize": True},
        "audio_config": None,
        "tie_word_embeddings": True,
    }


def gemma4(folder):
    """As gemma-4-31B-it."""
    config = gemma4_config(GEMMA4)
    return write_checkpoint(folder, config, random_tensors(config))


def gemma4_moe(folder):
    """As gemma-4-26B-A4B-it."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    config = gemma4_config(GEMMA4 | experts)
    return write_checkpoint(folder, config, random_tensors(config))


def gemma4_e(folder):
    """As gemma-4-E4B-it. Its last layers reuse earlier keys and values, and yet the file has projections for them."""
    text = GEMMA4 | {
        "num_hidden_layers": 4,
        "layer_types": 2 * GEMMA4["layer_types"],
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": False,
        "num_global_key_value_heads": None,
        "use_bidirectional_attention": None,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
    }
    audio = {"model_type": "gemma4_audio", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    towers = {"audio_config": audio | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16}}
    tensors = random_tensors(gemma4_config(text | {"num_kv_shared_layers": 0}) | towers)
    return write_checkpoint(folder, gemma4_config(text) | towers, tensors)


def gemma4_unified(folder):
    """As gemma-4-12B-it, which embeds images and sound with no towers."""
    vision = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
    config = {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified",
        "text_config": GEMMA4 | {"model_type": "gemma4_unified_text"},
        "vision_config": vision | {"model_type": "gemma4_unified_vision"},
        "audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 16},
        "tie_word_embeddings": True,
    }
    names = {r"embed_vision\.(patch_|pos_)": r"vision_embedder.\1", r"\.multimodal_embedder": ""}
    return write_checkpoint(folder, config, renamed(random_tensors(config), names))
