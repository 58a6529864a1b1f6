"""Invisible marks at the ends of a reply's parts. They show whether a template kept each, and where the turn ends."""

import re

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.template import TemplateMessage
from longrein.tokenizer_alignment.vocabulary import LEAD

REASONING_SENTINEL = LEAD + "\ufdd3"
TEXT_SENTINEL = LEAD + "\ufdd4"
CALL_SENTINEL = LEAD + "\ufdd5"
SENTINEL = re.compile(f"{LEAD}[\ufdd3-\ufdd5]")


def with_sentinels(model: ChatModel, reply: TemplateMessage) -> TemplateMessage:
    """Put a sentinel after a reply's reasoning, its text and each call's name. A blank reply gets one as its text."""
    marked = dict(reply)
    sentinels = dict.fromkeys(model.traits.reasoning_keys, REASONING_SENTINEL) | {"content": TEXT_SENTINEL}
    for key, sentinel in sentinels.items():
        body = (reply.get(key) or "").rstrip()
        if body:
            marked[key] = body + sentinel + reply[key][len(body) :]
    if reply.get("tool_calls"):
        marked["tool_calls"] = []
        for call in reply["tool_calls"]:
            function = {**call["function"], "name": call["function"]["name"] + CALL_SENTINEL}
            marked["tool_calls"].append({**call, "function": function})
    if marked == reply:
        marked["content"] += TEXT_SENTINEL
    return marked


def without_sentinels(text: str) -> str:
    """Take the sentinels out of rendered text."""
    return SENTINEL.sub("", text)


def end_of_turn(model: ChatModel, text: str, start: int) -> int | None:
    """Find the token that ends a turn with sentinels. Before the turn's last part, only a stop token can end it."""
    stop = model.stop_pattern.search(text, start)
    sentinels = list(SENTINEL.finditer(text, start, stop.start() if stop else len(text)))
    if not sentinels:
        return None
    end_of_turn_token = model.end_of_turn_pattern.search(text, sentinels[-1].end())
    return end_of_turn_token.start() if end_of_turn_token else None


def keeps_every_part(marked: TemplateMessage, rendered: str) -> bool:
    """Check that what a template made of a reply still has each of its sentinels."""
    texts = f"{marked.get('reasoning_content')}{marked['content']}"
    for sentinel in (REASONING_SENTINEL, TEXT_SENTINEL):
        if sentinel in texts and sentinel not in rendered:
            return False
    return rendered.count(CALL_SENTINEL) >= len(marked.get("tool_calls", ()))
