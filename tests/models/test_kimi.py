"""Kimi K2 and K2.5 are read, and given to engines, without their remote code."""

import json
import random

import pytest
import tiktoken
import tiktoken.load
import torch
import transformers

from longrein.models.files import ModelFiles
from longrein.models.tokenizer import read_tokenizer
from longrein.models.tree_attention import load_model
from tests.support.commands import longrein_here, read_lines
from tests.support.engines import read_weights
from tests.support.materials import wheel
from tests.support.tiny_run import write_config
from tests.trainer import published

PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
"""The pattern that Kimi's tokenizer gives to tiktoken."""
FRAGMENTS = ["the", "The", "THE", "hello", "toolFunction", "I'm", "'RE", "12345", "3.14", "({[", "//", "_", "-"]
FRAGMENTS += ["中文", "汉字。", "かな", "한글", "é", "e\u0301", "Ж", "ǅ", "🙂"]
FRAGMENTS += [" ", "  ", "\t", "\n", "\r\n", "\n\n", "\u00a0", "\u3000", "<think>", "<|im_end|>"]


def assert_ids_are_tiktokens(folder, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    ranks = tiktoken.load.load_tiktoken_bpe(str(folder / "tiktoken.model"))
    named = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    controls = {token["content"]: int(token_id) for token_id, token in named.items()}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=controls)
    ours = read_tokenizer(ModelFiles(folder))
    assert ours.get_vocab_size() == len(ranks) + 256
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(FRAGMENTS, k=12))
        assert ours.encode(text).ids == theirs.encode(text, allowed_special="all"), text


def test_the_tokenizer_gives_tiktokens_ids(tmp_path, monkeypatch):
    published.kimi_k2(tmp_path)
    assert_ids_are_tiktokens(tmp_path, monkeypatch)


@pytest.mark.real(area="templates")
def test_the_tokenizer_gives_tiktokens_ids_on_a_real_vocabulary(tmp_path, monkeypatch):
    published.kimi_k2(tmp_path)
    vocabulary = (wheel("qwen-agent==0.0.34") / "qwen_agent/utils/qwen.tiktoken").read_text()
    (tmp_path / "tiktoken.model").write_text(vocabulary)
    count = len(vocabulary.splitlines())
    named = {count + 2: {"content": "<|im_end|>"}, count + 11: {"content": "<think>", "special": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))
    assert_ids_are_tiktokens(tmp_path, monkeypatch)


@pytest.mark.parametrize("write", [published.kimi_k2, published.kimi_k2_5])
def test_the_copy_that_engines_load_needs_no_remote_code(tmp_path, write):
    copy = write(tmp_path)
    config = transformers.AutoConfig.from_pretrained(copy, trust_remote_code=False).get_text_config()
    assert config.model_type == "deepseek_v3"
    assert not hasattr(config, "quantization_config")
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
    text = "<|im_start|>the user<think>"
    assert tokenizer.encode(text) == read_tokenizer(ModelFiles(tmp_path)).encode(text).ids


def test_a_bf16_checkpoint_with_kimis_model_type_loads(tmp_path):
    config = published.kimi_config()
    published.write_checkpoint(tmp_path, config | {"model_type": "kimi_k2"}, published.deepseek_tensors(config))
    assert type(load_model(tmp_path, torch.float32)) is transformers.DeepseekV3ForCausalLM


def test_int4_weights_are_nibbles_from_the_lowest_less_8_times_their_groups_scale(tmp_path):
    name = "language_model.model.layers.1.mlp.experts.0.up_proj.weight"
    converted = read_weights(published.kimi_k2_5(tmp_path))
    stored = read_weights(tmp_path)
    words = stored[f"{name}_packed"].tolist()
    levels = torch.tensor([[((word >> shift) & 15) - 8 for word in row for shift in range(0, 32, 4)] for row in words])
    assert torch.equal(converted[name], levels * stored[f"{name}_scale"].repeat_interleave(32, 1))
    assert [other for other in converted if other.startswith(name)] == [name]


@pytest.mark.slow
def test_kimi_k2_5_as_published_goes_through_the_loop_and_its_merged_adapter_is_a_deepseek_v3(tmp_path, monkeypatch):
    model = tmp_path / "model"
    monkeypatch.setenv("LONGREIN_CACHE", str(model / "cache"))
    base = read_weights(published.kimi_k2_5(model))
    settings = [
        "steps=1",
        "trainer.ranks=2",
        "trainer.expert_parallel=2",
        "trainer.lora.rank=2",
        "rollout.max_tokens=16",
    ]
    longrein_here("train", write_config(tmp_path, model), *settings)
    step = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert step["train/logprob_gap_max"] < 1e-4 < step["train/grad_norm"]

    longrein_here("export", tmp_path / "run", "--format", "model", "-o", tmp_path / "merged")
    merged = read_weights(tmp_path / "merged")
    assert ModelFiles(tmp_path / "merged").read_json("config.json")["model_type"] == "deepseek_v3"
    assert {f"language_model.{name}" for name in merged} == {
        name for name in base if name.startswith("language_model.")
    }
    adapted = "model.layers.0.self_attn.o_proj.weight"
    assert not torch.equal(merged[adapted], base[f"language_model.{adapted}"])
