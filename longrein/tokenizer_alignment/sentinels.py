"""Marks at the ends of a reply's parts, which show whether a template kept each part, and where its turn ends."""

import re

from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.template import Chat
from longrein.tokenizer_alignment.vocabulary import LEAD
from longrein.types.messages import Message

REASONING, TEXT, CALL = LEAD + "\ufdd3", LEAD + "\ufdd4", LEAD + "\ufdd5"
TRACER = re.compile(f"{LEAD}[\ufdd3-\ufdd5]")


def is_blank(reply: Message) -> bool:
    return not (reply.calls or reply.text.strip() or reply.reasoning.strip())


def traced(model: ChatModel, chat: Chat) -> Chat:
    marked = dict(chat)
    for key, tracer in (dict.fromkeys(model.traits.reasoning_keys, REASONING) | {"content": TEXT}).items():
        if body := (chat.get(key) or "").rstrip():
            marked[key] = body + tracer + chat[key][len(body) :]
    if calls := chat.get("tool_calls"):
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": call["function"]["name"] + CALL}} for call in calls
        ]
    return marked if marked != chat else {**chat, "content": chat["content"] + TEXT}


def end_of_turn(model: ChatModel, text: str, start: int) -> int | None:
    """Where the token that ends a traced turn is. Before its last part, only a stop token can end it."""
    stop = model.stop_pattern.search(text, start)
    parts = list(TRACER.finditer(text, start, stop.start() if stop else len(text)))
    ender = model.end_of_turn_pattern.search(text, parts[-1].end()) if parts else None
    return ender.start() if ender else None


def keeps_every_part(chat: Chat, rendered: str) -> bool:
    """`chat` is traced, and `rendered` is what the template made of it."""
    texts = f"{chat.get('reasoning_content')}{chat['content']}"
    kept = all(tracer in rendered for tracer in (REASONING, TEXT) if tracer in texts)
    return kept and rendered.count(CALL) >= len(chat.get("tool_calls", ()))
