"""Rows of a data file as token ids, rendered as the gateway renders a request."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from longrein.config.base import Config
from longrein.data.columns import misspelling_of, structured, text_or_messages
from longrein.data.rows import Row, Source, load_rows
from longrein.gateway.protocols import chat_completions
from longrein.models.files import ModelFiles
from longrein.tasks.prompts import as_one_text, checked_messages
from longrein.tasks.suite import HashRange, hash_fraction
from longrein.telemetry.logs import log
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.demonstrations import ids_of_chat, ids_of_reply
from longrein.trainer.protocol import Example, ExampleBranch
from longrein.types.errors import LongreinError
from longrein.types.messages import Conversation, without_annotations
from longrein.types.turns import as_ids

RowFormat = Literal["chats", "pairs"]
_SHAPES = {
    "chats": '"messages", or "prompt" and "completion", or exported "token_ids" and "loss_mask"',
    "pairs": '"chosen" and "rejected", each a whole chat or a reply to its "prompt"',
}
_TEXT_OR_MESSAGES = ("prompt", "completion", "chosen", "rejected")
_STRUCTURES = ("messages", "tools", "chat_template_kwargs", "token_ids", "loss_mask", "sequences")
_KEYS = (*_TEXT_OR_MESSAGES, *_STRUCTURES, "system")
_OTHER_TRAINERS_KEYS = (
    *("input", "instruction", "context", "history", "system_prompt", "reasoning", "reasoning_content", "thinking"),
    *("enable_thinking", "images", "videos"),
)
"""Columns that change what other trainers learn from a row. Leaving one out could teach something else."""


class DataSource(Config):
    """One `[[data]]` table: a file or a dataset of rows, and which part of it is trained."""

    source: Source
    """A file or folder of rows, or the name of a dataset on the Hugging Face hub."""
    split: str | None = None
    """The split to take, of a dataset on the hub."""
    part: HashRange = (0, 1)
    """A range of a hash of the row, so that (0, 0.9) and (0.9, 1) split a source for good."""
    weight: PositiveFloat = 1.0
    """The source's share of each batch, against the other sources' weights."""
    turns: Literal["all", "last"] = "all"
    """Which of a chat's assistant turns are trained: `all`, or only the `last`."""
    max_tokens: PositiveInt | None = None
    """Rows with more tokens than this are left out."""
    ignore: list[str] = []
    """Columns to leave out, such as an `input` that the model is not meant to see."""


Data = Annotated[list[DataSource], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)]


class Reader:
    """Turns the rows of data sources into examples for one model. `moment` is the time that its template may print."""

    def __init__(self, model: ChatModel, files: ModelFiles, objective: RowFormat, moment: float) -> None:
        self._model = model
        self._objective = objective
        self._now = moment
        self._context = files.text_config.get("max_position_embeddings", 2**31)
        self._pad = files.text_config.get("pad_token_id")

    def read(self, source: DataSource) -> list[Example]:
        """Read and tokenize the rows of a source. A row that cannot be trained as it is written is refused."""
        if self._objective == "pairs" and source.turns != "all":
            raise LongreinError("`turns` is for `longrein sft`. A reward model scores a chat at its end.")
        too_long = 0
        ignored = {name.lower() for name in source.ignore}

        def make(row: Row, _: int) -> Example | None:
            nonlocal too_long
            row = {key: structured(value) if key in _STRUCTURES else value for key, value in row.items()}
            key = json.dumps(_identity(row), sort_keys=True, default=str)
            if not source.part[0] <= hash_fraction(key) < source.part[1]:
                return None
            row = {key: value for key, value in row.items() if key.lower() not in ignored}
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

        headers = (*_TEXT_OR_MESSAGES, *_STRUCTURES)
        examples = load_rows(source.source, source.split, make, headers=headers, parse_cell=_parse_cell)
        if too_long:
            log.info(f"{too_long} rows of {source.source} have over {source.max_tokens} tokens, and are left out.")
        if not examples:
            raise LongreinError(f"No row of {source.source} is left to train on. Check `part` and `max_tokens`.")
        return examples

    def _demonstration(self, row: Row, turns: str) -> Example:
        if "token_ids" in row or "sequences" in row:
            exported = [] if row.get("status") == "failed" else row.get("sequences", [row])
            sequences = [self._exported(sequence, turns) for sequence in exported]
            return [branch for branch in sequences if branch.spans]
        prompt = [] if "messages" in row else self._messages(row, "prompt")
        answer = self._messages(row, "completion" if prompt else "messages")
        messages = _whole_chat(prompt + answer, row)
        first = len(messages) - len(answer)
        if any(message.get("weight", 1) not in (0, 1) for message in messages):
            raise LongreinError("a message's weight must be 0 or 1.")
        chat = _conversation(self._model, messages, row)
        replies = [
            number
            for number, message in enumerate(messages)
            if number >= first and message["role"] == "assistant" and message.get("weight", 1)
        ]
        if not replies or replies[0] == 0:
            raise LongreinError("it needs an assistant message that follows another message.")
        if turns == "last":
            replies = replies[-1:]
        branches: Example = []
        for number in replies:
            ids, start = ids_of_reply(self._model, chat, number, self._now)
            spans = [(start, len(ids))]
            if branches and ids[:start].tobytes().startswith(branches[-1].ids):  # It continues the last branch.
                spans = branches.pop().spans + spans
            branches.append(ExampleBranch(ids=ids.tobytes(), spans=spans))
        return branches

    def _exported(self, sequence: Any, turns: str) -> ExampleBranch:
        try:
            ids, mask = (msgspec.convert(sequence.get(key), list[int]) for key in ("token_ids", "loss_mask"))
        except (msgspec.ValidationError, AttributeError) as error:
            raise LongreinError("token_ids and loss_mask must be lists of whole numbers.") from error
        if len(ids) != len(mask) or any(mask[:1]) or not all(0 <= token < self._model.vocab_size for token in ids):
            raise LongreinError("token_ids must be of this model, with a loss_mask of their length that starts at 0.")
        edges = np.flatnonzero(np.diff([0, *map(bool, mask), 0])).tolist()
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        return ExampleBranch(ids=as_ids(ids).tobytes(), spans=spans[-1:] if turns == "last" else spans)

    def _pair(self, row: Row) -> Example:
        branches = []
        for key in ("chosen", "rejected"):
            messages = _whole_chat(self._answered(row, key), row)
            ids = ids_of_chat(self._model, _conversation(self._model, messages, row), self._now)
            end = int(np.flatnonzero(ids != self._pad)[-1]) + 1  # Where transformers reads a classifier.
            branches.append(ExampleBranch(ids=as_ids([*ids[:end], 0]).tobytes(), spans=[(end, end + 1)]))
        return branches

    def _answered(self, row: Row, key: str) -> list[Any]:
        """Return the prompt and then a reply, unless the reply repeats the prompt or there is no prompt."""
        reply = self._messages(row, key)
        prompt = self._messages(row, "prompt") if "prompt" in row or reply[0].get("role") == "assistant" else []
        return reply if all(message in reply[:-1] for message in prompt) else prompt + reply

    def _messages(self, row: Row, key: str) -> list[Any]:
        if key not in row:
            meant = next((name for name in row if misspelling_of(name, _KEYS) == key), None)
            hint = f"Did you mean that by {meant!r}?" if meant else f"A row has {_SHAPES[self._objective]}."
            raise LongreinError(f"it has no {key!r}. {hint}")
        value = row[key]
        if key == "messages" or isinstance(value, list | dict):
            return [_with_reasoning(message) for message in checked_messages(value, key)]
        return [{"role": "user" if key == "prompt" else "assistant", "content": _text(row, key)}]


def _parse_cell(column: str, text: str) -> Any:
    return text_or_messages(text) if column in _TEXT_OR_MESSAGES else text


def _text(row: Row, key: str) -> str:
    """Return a cell as text. A whole number has one spelling, but 1.10 and 1.1 are the same once they are read."""
    value = row[key]
    if isinstance(value, str | int):
        return value if isinstance(value, str) else json.dumps(value)
    if isinstance(value, float) and math.isnan(value):
        raise LongreinError(f"its {key} is NaN, which stands for a missing value. Fill it in, or remove the row.")
    raise LongreinError(f"its {key}, {value!s:.60}, is not stored as text, so its spelling is lost. Store it as text.")


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Take `thinking` as a message's reasoning, as datasets for gpt-oss's template call it."""
    return {"reasoning_content": message["thinking"], **message} if message.get("thinking") else message


def _whole_chat(messages: list[Any], row: Row) -> list[Any]:
    """Put the row's `system` first, and refuse a row of which the chat leaves out a part."""
    if row.get("system", "") != "":
        system = _text(row, "system")
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif system.strip() not in as_one_text(messages[:1]):
            raise LongreinError('it has a "system" column and another system message. Keep one.')
    for name, value in row.items():
        if name in _KEYS or value in ("", []):
            continue
        ignoring = f'To train without it, set `ignore = ["{name}"]` beside `source`.'
        meant = misspelling_of(name, _KEYS)
        if meant and meant not in row and meant not in _TEXT_OR_MESSAGES:
            raise LongreinError(f"unknown column {name!r}. Did you mean {meant!r}? {ignoring}")
        if _is_left_out(name, value, messages):
            raise LongreinError(f"its {name!r} would not be trained on. Make it part of the chat. {ignoring}")
    return messages


def _is_left_out(column: str, value: Any, messages: list[Any]) -> bool:
    """Return whether a column says something that the chat does not. A `label` of false marks a reply as bad."""
    if column == "label":
        return str(value).strip().lower() == "false"
    if column.lower() not in _OTHER_TRAINERS_KEYS:
        return False
    reasoning = [str(message.get("reasoning_content") or message.get("reasoning") or "") for message in messages]
    return str(value).strip() not in "\n".join([as_one_text(messages), *reasoning])


def _conversation(model: ChatModel, messages: Sequence[Any], row: Row) -> Conversation:
    request = {key: row[key] for key in ("tools", "chat_template_kwargs") if row.get(key)}
    request["messages"] = list(map(without_annotations, messages))
    conversation = (
        chat_completions.read(json.dumps(request, default=str).encode(), {}, lambda _: None).to_request().prompt
    )
    assert isinstance(conversation, Conversation)
    return model.settings.applied_to(conversation)


def _identity(row: Row) -> Any:
    """Return what a row is split by, so that rows of one prompt, task or episode fall on the same side."""
    exported = row.get("episode") or ("sequences" in row and row.get("id"))
    return (row.get("task") or exported) if exported else row.get("prompt") or row
