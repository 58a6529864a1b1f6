"""Rows of a data file as token ids, rendered as the gateway renders a request."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from longrein.core.config import Config
from longrein.core.errors import LongreinError
from longrein.core.messages import Conversation
from longrein.core.models import ModelFiles
from longrein.core.turns import as_ids
from longrein.gateway.protocols import chat_completions
from longrein.tasks.rows import Row, Source, load_rows, structured, with_lower_headers
from longrein.tasks.suite import Part, share_of
from longrein.telemetry.logs import log
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.demonstrations import ids_of_chat, ids_of_reply
from longrein.trainer.protocol import Branch, Example, Objective

_SHAPES = {
    "chats": '"messages", or "prompt" and "completion", or exported "token_ids" and "loss_mask"',
    "pairs": '"chosen" and "rejected", each a whole chat or a reply to its "prompt"',
}


class DataSource(Config):
    source: Source
    split: str | None = None
    """Of a dataset on the hub."""
    part: Part = (0, 1)
    """A range of a hash of the row, so that (0, 0.9) and (0.9, 1) split a source for good."""
    weight: PositiveFloat = 1.0
    """Its share of each batch, against the other sources'."""
    turns: Literal["all", "last"] = "all"
    """Which of a chat's assistant turns are trained."""
    max_tokens: PositiveInt | None = None
    """Longer rows are left out."""


Data = Annotated[list[DataSource], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)]


class Reader:
    def __init__(self, model: ChatModel, files: ModelFiles, objective: Objective, moment: float) -> None:
        self._model, self._objective, self._now = model, objective, moment
        self._context = files.text_config.get("max_position_embeddings", 2**31)
        self._pad = files.text_config.get("pad_token_id")

    def read(self, source: DataSource) -> list[Example]:
        if self._objective == "pairs" and source.turns != "all":
            raise LongreinError("`turns` is for `longrein sft`. A reward model scores a chat at its end.")
        too_long = 0

        def make(row: Row, _: int) -> Example | None:
            nonlocal too_long
            row = with_lower_headers(row)
            row = {key: structured(value) if _is_structure(key, value) else value for key, value in row.items()}
            key = json.dumps(_identity(row), sort_keys=True, default=str)
            if not source.part[0] <= share_of(key) < source.part[1]:
                return None
            example = self._pair(row) if self._objective == "pairs" else self._demonstration(row, source.turns)
            longest = max((branch.spans[-1][1] - 1 for branch in example), default=0)
            if source.max_tokens and longest > source.max_tokens:
                too_long += 1
                return None
            if longest > self._context:
                raise LongreinError(
                    f"it has {longest} tokens, and the model's context is {self._context}. Set `max_tokens` beside "
                    "`source` to leave such rows out."
                )
            return example or None

        examples = load_rows(source.source, source.split, make)
        if too_long:
            log.info(f"{too_long} rows of {source.source} have over {source.max_tokens} tokens, and are left out.")
        if not examples:
            raise LongreinError(f"No row of {source.source} is left to train on. Check `part` and `max_tokens`.")
        return examples

    def _demonstration(self, row: Row, turns: str) -> Example:
        if "token_ids" in row or "sequences" in row:
            exported = [] if row.get("status") == "failed" else row.get("sequences", [row])
            return [branch for sequence in exported if (branch := self._exported(sequence, turns)).spans]
        prompt = [] if "messages" in row else self._messages(row, "prompt")
        messages, first = prompt + self._messages(row, "completion" if prompt else "messages"), len(prompt)
        if any(message.get("weight", 1) not in (0, 1) for message in messages):
            raise LongreinError("a message's weight must be 0 or 1.")
        chat = _conversation(messages, row)
        replies = [n for n, m in enumerate(messages) if n >= first and m["role"] == "assistant" and m.get("weight", 1)]
        if not replies or replies[0] == 0:
            raise LongreinError("it needs an assistant message that follows another message.")
        branches: Example = []
        for number in replies[-1:] if turns == "last" else replies:
            ids, start = ids_of_reply(self._model, chat, number, self._now)
            extended = bool(branches) and ids[:start].tobytes().startswith(branches[-1].ids)
            branches.append(Branch(ids.tobytes(), [*(branches.pop().spans if extended else ()), (start, len(ids))]))
        return branches

    def _exported(self, sequence: Any, turns: str) -> Branch:
        try:
            ids, mask = (msgspec.convert(sequence.get(key), list[int]) for key in ("token_ids", "loss_mask"))
        except (msgspec.ValidationError, AttributeError) as error:
            raise LongreinError("token_ids and loss_mask must be lists of whole numbers.") from error
        if len(ids) != len(mask) or any(mask[:1]) or not all(0 <= each < self._model.size for each in ids):
            raise LongreinError("token_ids must be of this model, with a loss_mask of their length that starts at 0.")
        edges = np.flatnonzero(np.diff([0, *map(bool, mask), 0])).tolist()
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        return Branch(as_ids(ids).tobytes(), spans[-1:] if turns == "last" else spans)

    def _pair(self, row: Row) -> Example:
        branches = []
        for key in ("chosen", "rejected"):
            ids = ids_of_chat(self._model, _conversation(self._answered(row, key), row), self._now)
            end = int(np.flatnonzero(ids != self._pad)[-1]) + 1  # Where transformers reads a classifier.
            branches.append(Branch(as_ids([*ids[:end], 0]).tobytes(), [(end, end + 1)]))
        return branches

    def _answered(self, row: Row, key: str) -> list[Any]:
        """The prompt and then a reply, unless that repeats the prompt or there is none."""
        reply = self._messages(row, key)
        prompt = self._messages(row, "prompt") if "prompt" in row or reply[0].get("role") == "assistant" else []
        return reply if all(message in reply[:-1] for message in prompt) else prompt + reply

    def _messages(self, row: Row, key: str) -> list[Any]:
        if key not in row:
            raise LongreinError(f"it has no {key!r}. A row has {_SHAPES[self._objective]}.")
        value = row[key]
        if isinstance(value, str | int | float) and key != "messages":
            text = value if isinstance(value, str) else json.dumps(value)
            return [{"role": "user" if key == "prompt" else "assistant", "content": text}]
        if not (value and isinstance(value, list) and all(isinstance(message, dict) for message in value)):
            raise LongreinError(f'{key} must be a list of messages, such as {{"role": "user", "content": "Hello"}}.')
        return value


def _conversation(messages: Sequence[Any], row: Row) -> Conversation:
    request = {"messages": messages, **{key: row[key] for key in ("tools", "chat_template_kwargs") if row.get(key)}}
    conversation = chat_completions.read(json.dumps(request, default=str).encode(), {}).ask().prompt
    assert isinstance(conversation, Conversation)
    return conversation


def _is_structure(key: str, cell: Any) -> bool:
    """Whether a CSV cell is JSON to be read. A reply that happens to be JSON stays text."""
    if key in ("prompt", "completion", "chosen", "rejected"):
        return re.match(r'\s*\[\s*\{.*"role"\s*:', str(cell), re.DOTALL) is not None
    return key in ("messages", "tools", "chat_template_kwargs", "token_ids", "loss_mask", "sequences")


def _identity(row: Row) -> Any:
    """Rows of one prompt, or exports of one task or episode, belong on the same side of a split."""
    exported = row.get("episode") or ("sequences" in row and row.get("id"))
    return (row.get("task") or exported) if exported else row.get("prompt") or row
