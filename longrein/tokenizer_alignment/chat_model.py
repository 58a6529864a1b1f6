"""All that the gateway knows of a model: its vocabulary, its template and the template's habits."""

import json
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from longrein.core.errors import LongreinError, RequestError
from longrein.core.files import read_text
from longrein.core.messages import Framing, Message
from longrein.core.models import ModelFiles
from longrein.tokenizer_alignment.template import Chat, ChatTemplate, clock_at
from longrein.tokenizer_alignment.vocabulary import Vocabulary, any_of

_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class ChatModel:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, eos_ids: set[int], size: int) -> None:
        self.template = template
        self.vocabulary = Vocabulary(tokenizer, template.source)
        self.size = size
        """The rows of the model's embedding. An id outside them kills SGLang."""
        controls = self.vocabulary.controls
        enders = {s for s, i in controls.items() if i in eos_ids or s == template.special_tokens.get("eos_token")}
        enders |= self._probe_ender()
        self.stop_ids = sorted(eos_ids | {controls[spelling] for spelling in enders})
        self.ender_pattern = any_of(enders)
        """The control tokens that can end the model's turn in a rendered prompt."""

    @classmethod
    def load(cls, files: ModelFiles, chat_template: Path | None = None) -> Self:
        # tokenizer.json is what the model was trained with. AutoTokenizer splits some text differently.
        path = files.folder / "tokenizer.json"
        if not path.exists():
            raise LongreinError(
                f"{files.folder} has no tokenizer.json. `AutoTokenizer.from_pretrained(...).save_pretrained(...)` "
                "writes one."
            )
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises no narrower class.
            raise LongreinError(f"{path} is not a tokenizer: {error}. Download the model again.") from error
        config = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
        tokens = {f"{name}_token": config.get(f"{name}_token") for name in _SPECIAL_TOKENS}
        special = {name: t["content"] if isinstance(t, dict) else t for name, t in tokens.items() if t}
        template = ChatTemplate(_template_source(files, config, chat_template), special)
        size = files.text_config.get("vocab_size") or tokenizer.get_vocab_size()
        return cls(tokenizer, template, files.eos_ids, size)

    def variables(self, framing: Framing, moment: float) -> dict[str, Any]:
        """What the template gets besides the messages."""
        given = {**json.loads(framing.template_kwargs), "tools": json.loads(framing.tools)}
        return {**self.vocabulary.escape(given), "strftime_now": clock_at(moment)}

    def spell(self, message: Message) -> Chat:
        """The message as this template takes it."""
        chat = message.as_chat()
        if "reasoning_content" in chat:
            chat["thinking"] = chat["reasoning_content"]
        return chat

    def chat(self, message: Message) -> Chat:
        """The same, with control spellings escaped."""
        chat: Chat = self.vocabulary.escape(self.spell(message))
        return chat

    def _probe_ender(self) -> set[str]:
        """The control token that the template writes after the model's text, which may not be its eos."""
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)]
        try:
            text = self.template.render(messages, self.variables(Framing(), 0))
        except RequestError as error:
            raise LongreinError(f"This chat template cannot render a plain conversation. {error}") from error
        ender = self.vocabulary.control_pattern.search(text.partition("probe1")[2].partition("probe2")[0])
        return {ender[0]} if ender else set()


def _template_source(files: ModelFiles, config: dict[str, Any], override: Path | None) -> str:
    path = override or files.folder / "chat_template.jinja"
    if override or path.exists():
        return read_text(path, "chat template")
    source = config.get("chat_template") or files.read_json("chat_template.json").get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise LongreinError(
            f"{files.folder} has no chat template. Use an instruction-tuned model, or give a Jinja file with "
            "--chat-template (`chat_template` in a config)."
        )
    return str(source)
