"""Tiny random models with a real byte-level tokenizer."""

import json
import warnings
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = """hello world, this is the user and that is the assistant. the system has a tool and a function
with a name, arguments and parameters. list the files in this folder, then think about the answer."""
_GATED_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
HYBRIDS = {
    "qwen3_5_text": _GATED_DELTA_NET,
    "qwen3_5_moe_text": _GATED_DELTA_NET | _QWEN_EXPERTS,
    "qwen3_next": _GATED_DELTA_NET | _QWEN_EXPERTS,
    "nemotron_h": {
        "hybrid_override_pattern": "M*-ME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "tie_word_embeddings": False,
    },
}
"""The settings that `write_model` needs for each kind of model with recurrent layers."""


def byte_tokenizer(special=("<|endoftext|>", "<|im_start|>", "<|im_end|>")):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340 + len(special), special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer


def write_tokenizer(folder, tokenizer, template=CHATML, eos="<|im_end|>", **special):
    """All that a gateway needs of a model."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": tokenizer.token_to_id(eos)}
    (folder / "config.json").write_text(json.dumps(sizes))
    return folder


def write_model(folder, kind="llama", seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = byte_tokenizer()
    write_tokenizer(folder, tokenizer)
    sizes = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
    }
    tokens = {"eos_token_id": tokenizer.token_to_id("<|im_end|>"), "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | tokens | settings)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start at zero, where one that is added twice would not show.
            torch.nn.init.normal_(parameter, std=0.1)
        if name.endswith("A_log"):  # As it starts, a recurrent state fades in a token or two, so losing it would hide.
            torch.nn.init.uniform_(parameter, -4, -1)
    model.bfloat16().save_pretrained(folder)
    return folder


def reference_logprobs(model, ids, start, temperature=1.0):
    """Of ids[start:], by one plain forward pass."""
    import torch

    tokens = torch.tensor(list(ids), device=model.device)
    logits = model(tokens[None]).logits[0, start - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, tokens[start:, None])[:, 0]


def reference_model(folder):
    """Load a model in plain transformers, in fp32. Of Kimi K2.5 that is the language model."""
    import torch
    import transformers

    config = json.loads((Path(folder) / "config.json").read_text())
    if config["model_type"] == "kimi_k25":
        text_config = transformers.DeepseekV3Config(**config["text_config"])
        return transformers.DeepseekV3ForCausalLM.from_pretrained(
            folder, config=text_config, key_mapping={r"^language_model\.": ""}, dtype=torch.float32
        ).eval()
    has_no_text_class = config["model_type"] in ("mistral3", "qwen3_vl")
    auto_class = transformers.AutoModelForImageTextToText if has_no_text_class else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False).eval()


def with_adapter(model, config, tensors):
    """As peft applies it."""
    import peft

    with warnings.catch_warnings(action="ignore"):  # It warns of an adapter on a head that is tied.
        model = peft.get_peft_model(model, peft.LoraConfig(**config))
    factors = {name.removesuffix(".weight") + ".default.weight": tensor for name, tensor in tensors.items()}
    assert not model.load_state_dict(factors, strict=False).unexpected_keys
    return model
