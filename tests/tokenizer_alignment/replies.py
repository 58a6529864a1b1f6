"""Loads a family's model, and reads replies as the gateway does."""

import json

from longrein.models.files import ModelFiles
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.parser import PROMPT_END, ReplyParser
from longrein.types.messages import Message
from tests.support.materials import Family
from tests.support.writer import TOOLS, Writer


def read(model, prompt, ids, step, *, cut_short=False, tools=TOOLS):
    parser = ReplyParser(model.format, prompt[-PROMPT_END:], tools)
    detokenizer = Detokenizer(model.vocabulary)
    parts = [part for end in range(step, len(ids), step) for part in parser.feed(detokenizer.feed(ids[:end]))]
    parts += parser.feed(detokenizer.finish(ids)) + parser.finish(cut_short=cut_short)
    streamed, whole = (summary(message) for message in (Message("assistant", tuple(parts)), parser.message()))
    assert streamed == whole
    return *whole, parser.malformed_calls


def summary(message):
    return message.reasoning, message.text, [(call.name, json.loads(call.arguments)) for call in message.calls]


def load(name, folder, **config):
    family = Family.named(name)
    path = family.write(folder) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    model = ChatModel.load(ModelFiles(folder))
    writer = Writer(family, folder, model.traits)
    return (
        model,
        writer,
        writer.render([{"role": "user", "content": "Q"}], tools=TOOLS if model.format.call_style else None),
    )


def exact(value):
    """Tells 1 from 1.0 and from true."""
    return json.dumps(value, sort_keys=True)
