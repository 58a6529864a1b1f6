import inspect
import random

import pytest

from longrein.models.files import ModelFiles
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.vocabulary import any_of
from longrein.tokenizer_alignment.words import Words
from tests.support.materials import Family

REAL = [pytest.param(name, marks=pytest.mark.real(area="templates")) for name in ("qwen", "llama3", "tekken")]


@pytest.mark.parametrize("vocabulary", [None, *REAL])
def test_the_short_cut_gives_the_tokenizers_own_ids(vocabulary, tmp_path):
    tokenizer = ChatModel.load(ModelFiles(Family.named("qwen3").write(tmp_path, vocabulary))).vocabulary.tokenizer
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    words, rng = Words.of(tokenizer, any_of(added)), random.Random(0)
    pieces = [*map(chr, range(128)), *added, *[" ", "  ", "\n", "\r\n", "'s", "'RE", "the", "The", "007", "<|im_"] * 6]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(40))) for _ in range(5000)] + [inspect.getsource(random)]
    for text in filter(str.isascii, texts):
        assert words.encode(text).tolist() == tokenizer.encode(text, add_special_tokens=False).ids, repr(text)
    assert words.encode("naïve") is None
