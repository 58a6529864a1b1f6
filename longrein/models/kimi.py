"""Kimi K2 and K2.5 without their remote code. Their language model is DeepSeek-V3's, and their tokenizer tiktoken's."""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from longrein.models.files import ModelFiles
from longrein.runtime.files import read_text
from longrein.types.errors import LongreinError

VOCABULARY = "tiktoken.model"
_MODEL_TYPES = ("kimi_k2", "kimi_k25")
_CONTROL_TOKENS = 256
"""How many ids follow the vocabulary. Those that tokenizer_config.json does not name are reserved."""
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
"""What Kimi cuts a text into before it merges bytes. Only its remote code says so."""


def with_standard_model_type(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json with Kimi's language model under DeepSeek-V3's name. Any other is returned as it is."""
    if config.get("model_type") not in _MODEL_TYPES:
        return config
    config = {key: value for key, value in config.items() if key != "auto_map"}
    if config["model_type"] == "kimi_k2":
        return config | {"model_type": "deepseek_v3"}
    return config | {"text_config": with_standard_model_type(config.get("text_config") or {})}


def has_tiktoken_vocabulary(files: ModelFiles) -> bool:
    """Return whether this is a Kimi model whose tokenizer is in tiktoken's format alone."""
    is_kimi = files.read_json("config.json").get("model_type") in _MODEL_TYPES
    return is_kimi and (files.folder / VOCABULARY).exists() and not (files.folder / "tokenizer.json").exists()


def convert_tokenizer(files: ModelFiles) -> Tokenizer:
    """Make the tokenizer that gives the same ids as Kimi's own."""
    from transformers.convert_slow_tokenizer import TikTokenConverter  # It is slow to import.

    ranks = _read_ranks(files.folder / VOCABULARY)
    converter: Any = TikTokenConverter(pattern="|".join(_PIECES))
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own reader needs the tiktoken package.
    tokenizer: Tokenizer = converter.converted()

    named = files.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
    for token_id in range(len(ranks), len(ranks) + _CONTROL_TOKENS):
        token = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
    return tokenizer


def write_standard_tokenizer(files: ModelFiles, folder: Path) -> None:
    """Write Kimi's tokenizer into a folder in the form that engines read without remote code."""
    convert_tokenizer(files).save(str(folder / "tokenizer.json"))
    config = files.read_json("tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    config.pop("auto_map", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


def _read_ranks(path: Path) -> dict[bytes, int]:
    lines = [line.split() for line in read_text(path, "model file").splitlines() if line]
    try:
        return {base64.b64decode(token): int(rank) for token, rank in lines}
    except ValueError as error:
        raise LongreinError(f"{path} is not a tiktoken vocabulary: {error}. Download the model again.") from error
