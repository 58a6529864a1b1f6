"""Writes two tiny models, each with its own tokenizer. They answer with one of their words, chosen at random."""

import random
import sys
from pathlib import Path

import torch
from post import COUNTRIES, GOODS, ROADS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def make_tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|end|>", "<|user|>", "<|assistant|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def make_model(folder, prompts, words):
    tokenizer = make_tokenizer(prompts + words)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, initializer_range=0.1, **sizes)
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.lm_head.parameters(), 2e-2)
    for _ in range(60):  # Only the head, and on every word alike, so that no right answer is given away.
        texts = [
            f"<|user|>{each}<|end|><|assistant|>{word}<|end|>" for each in random.sample(prompts, 4) for word in words
        ]
        ids = torch.tensor(tokenizer(texts).input_ids)
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - 2, -100)).loss.backward()
        optimizer.step()
        model.zero_grad()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    disable_progress_bar()
    random.seed(0)
    torch.manual_seed(0)
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/two-agents-models")
    make_model(folder / "clerk", [f"Send {goods} to {city}" for goods in GOODS for city in COUNTRIES], list(ROADS))
    make_model(folder / "driver", list(ROADS), list(ROADS.values()))
    print(f"The models are in {folder}")
