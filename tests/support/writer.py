"""A stand-in for a model of any family: it writes a reply the way that family's own template does."""

import json
import os
import re

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

from longrein.tokenizer_alignment.vocabulary import restore_marks

PROPERTIES = {
    "command": {"type": "string", "description": "What to run."},
    "seconds": {"type": "integer", "description": "How long."},
    "quiet": {"type": "boolean", "description": "Whether to print."},
    "paths": {"type": "array", "items": {"type": "string"}, "description": "Where."},
}


def tool(name):
    parameters = {"type": "object", "properties": PROPERTIES, "required": ["command"]}
    return {"type": "function", "function": {"name": name, "description": "Runs it.", "parameters": parameters}}


TOOLS = [tool("run"), tool("look_up")]
_OPENED = {
    "<think>": "</think>",
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "Here are my reasoning steps:": "\n[BEGIN FINAL RESPONSE]",
}
_CLOSED = ("</think>", "<channel|>", "<|END_THINKING|>", "</think:opensource>")


class Writer:
    def __init__(self, family, folder, traits):
        self.family = family
        self.traits = traits
        self.reference = AutoTokenizer.from_pretrained(folder)

    def render(self, chats, **variables):
        variables = {"add_generation_prompt": True} | variables
        if self.traits.null_content:  # `apply_chat_template` drops a null content, without which these write no call.
            template = _compile_jinja_template(self.reference.chat_template)
            return template.render(messages=chats, **self.reference.special_tokens_map, **variables)
        return self.reference.apply_chat_template(chats, tokenize=False, **variables)

    def write(self, reasoning, text, calls, /, *, first_id=0, **variables):
        """The reply and the token that ends it. A part that the template does not write is not in it."""
        question = {"role": "user", "content": "Q"}
        message = {"role": "assistant", "content": text}
        variables = {"tools": TOOLS if calls else None, **variables}
        asked = self.render([question], **variables)
        thinks = not asked.rstrip().endswith(_CLOSED)
        if reasoning and thinks and not (calls and text and self.traits.refuses_crowded_calls):
            message |= dict.fromkeys(self.traits.reasoning_keys, reasoning)
        if calls:
            serialize = json.dumps if self.traits.arguments == "string" else dict
            message["content"] = None if self.traits.null_content else text
            message["tool_calls"] = [
                {
                    "id": f"sampled{i:02}",
                    "type": "function",
                    "function": {"name": name, "arguments": serialize(arguments)},
                }
                for i, (name, arguments) in enumerate(calls, first_id)
            ]
        answered = self.render([question, message], add_generation_prompt=False, **variables)
        shared = os.path.commonprefix([asked, answered])  # noqa: RUF071
        turn = answered[len(shared if shared == asked else re.sub(r"<[^<>\s]*\Z", "", shared)) :]
        for opening, closing in _OPENED.items():
            if asked.rstrip().endswith(opening) and closing not in turn:
                turn = reasoning + closing + turn
        if shared != asked and not thinks:
            turn = re.sub(r"\A\s*(<?/?think(:opensource)?>|\s)*", "", turn)
        turn = restore_marks(turn)
        end = re.search("|".join(map(re.escape, self.family.stops)), turn)
        # GLM's turn ends on the next role's token, which a last turn does not have.
        return (turn[: end.start()], end[0]) if end else (turn, self.family.stops[-2:][-1 if calls else 0])
