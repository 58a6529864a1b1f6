"""All that the gateway knows of a model: its vocabulary, its template's traits and its response format."""

import json
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer

from longrein.models.files import TOOL_USE_TEMPLATE, ModelFiles
from longrein.runtime.files import read_text
from longrein.telemetry.logs import warn_once
from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.probes import QUESTION, RESULT, TEXT, THOUGHT, call, reply, said
from longrein.tokenizer_alignment.reply_trials import ReplyTrials
from longrein.tokenizer_alignment.settings import TemplateSettings
from longrein.tokenizer_alignment.template import Chat, ChatTemplate, clock_at, with_tool_use
from longrein.tokenizer_alignment.template_traits import TemplateTraits
from longrein.tokenizer_alignment.vocabulary import Vocabulary, any_of
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Message, TemplateArgs

_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class ChatModel:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        eos_ids: set[int],
        size: int,
        response_template: dict[str, Any] | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        self.template = template
        self._framings = WeakKeyDictionary[TemplateArgs, dict[str, Any]]()
        """A run's episodes share their tools, which can be most of a prompt. They are kept while an episode is."""
        self.size = size
        """The rows of the model's embedding. An id outside them kills SGLang."""
        self.traits = TemplateTraits.probe(template)
        # Some templates put their tags together from pieces, so that only a rendering shows them.
        sample = self.try_render([QUESTION, reply(THOUGHT, call()), RESULT], tools=probes.TOOLS)
        self.vocabulary = Vocabulary(tokenizer, template.source + sample)
        controls, eos = self.vocabulary.controls, template.special_tokens.get("eos_token")
        stops = {spelling for spelling, i in controls.items() if i in eos_ids or spelling == eos}
        enders = self._probe_enders(stops)
        trials = ReplyTrials(self._try_render, self.vocabulary, eos_ids | {controls[spelling] for spelling in stops})
        self._verdict = trials.verdict(template.source, response_template, self.traits)
        self.format = self._verdict.format
        if self.format.style and (stop := self.format.style.stop) and stop in controls:
            stops.add(stop)
        self.stop_ids = sorted(eos_ids | {controls[spelling] for spelling in stops})
        self.stop_pattern = any_of(stops)
        self.end_of_turn_pattern = any_of(stops | enders)
        """The control tokens that can follow the model's turn in a prompt. Some of them it does not stop on."""
        self.ends_calls = bool(
            self.end_of_turn_pattern.search(self._between(probes.VALUE, RESULT.text, reply(call()), RESULT))
        )
        """Whether the end of a turn with calls can be found in a prompt."""
        self._left_alone = {role: self._probe_escaping(role) for role in ("system", "user", "assistant", "tool")}
        # Templates look for these in an assistant's text, to cut off reasoning that came inline.
        reasoning = self.format.reasoning
        delimiters = f"{reasoning.open} {reasoning.close}" if reasoning and reasoning.open else ""
        self._left_alone["assistant"] |= frozenset(self.vocabulary.control_pattern.findall(delimiters))
        self.settings = TemplateSettings(template, arguments or {}, reasons=reasoning is not None)

    @classmethod
    def load(
        cls, files: ModelFiles, chat_template: Path | None = None, arguments: dict[str, Any] | None = None
    ) -> Self:
        """`arguments` are the run's `chat_template_kwargs`."""
        tokenizer = read_tokenizer(files)
        config = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
        tokens = {f"{name}_token": config.get(f"{name}_token") for name in _SPECIAL_TOKENS}
        special = {name: t["content"] if isinstance(t, dict) else t for name, t in tokens.items() if t}
        template = ChatTemplate(_template_source(files, config, chat_template), special)
        size = files.text_config.get("vocab_size") or tokenizer.get_vocab_size()
        return cls(tokenizer, template, files.eos_ids, size, config.get("response_template"), arguments)

    def require_readable_replies(self) -> Self:
        """For what serves chats. Training on given data, and reading a stored run, need no replies to be read."""
        if problem := self._verdict.chat_problem:
            raise LongreinError(
                f"This model cannot be served for chat: {problem}. Check `eos_token_id` in its generation config, or "
                "give it another chat template, or a `response_template` in its tokenizer config."
            )
        if (self.traits.arguments or self.traits.call_error) and self.format.style is None:
            warn_once(f"Requests with `tools` will be refused: {self._verdict.calls_problem}.")
        return self

    def variables(self, template_args: TemplateArgs, moment: float) -> dict[str, Any]:
        """What the template gets besides the messages."""
        if (read := self._framings.get(template_args)) is None:
            read = self._framings[template_args] = self._read_framing(template_args)
        return {**read, "strftime_now": clock_at(moment)}

    def _read_framing(self, template_args: TemplateArgs) -> dict[str, Any]:
        given, tools = json.loads(template_args.template_kwargs), json.loads(template_args.tools)
        for name in given:
            if name not in self.template.source:
                warn_once(f"A request sets {name!r:.80}, which this model's chat template does not use.")
        if tools and self.format.style is None:
            raise RequestError(
                f"`tools` cannot be honoured: {self._verdict.calls_problem}. Have the harness use text, or give "
                "the model another chat template or a response_template.",
                param="tools",
            )
        if tools and not self.traits.shows_tools:
            warn_once("This model's chat template does not show `tools`. Describe them in the system prompt.")
        return dict(self.vocabulary.escape({**given, "tools": tools}))

    def chat(self, message: Message) -> Chat:
        """The message as the template takes it, with control spellings escaped."""
        for part in self.traits.lost_from(message):
            warn_once(f"This model's chat template leaves out {part}, which a request has.")
        plain = self.traits.to_template_message(message)
        chat: Chat = self.vocabulary.escape(plain)
        if chat["content"] != plain["content"] and (keep := self._left_alone.get(message.role)):
            chat["content"] = self.vocabulary.escape(plain["content"], keep)
        return chat

    def render(self, chats: list[Chat], variables: dict[str, Any], *, prompting: bool = True) -> str:
        self.traits.check_shown(chats, variables.get("tools"))
        return self.template.render(self.traits.arrange(chats), variables, prompting=prompting)

    def try_render(self, messages: list[Message], /, **variables: Any) -> str:
        return self._try_render(messages, True, **variables)

    def _try_render(self, messages: list[Message], prompting: bool, /, **variables: Any) -> str:
        chats = self.traits.arrange(list(map(self.traits.to_template_message, messages)))
        return probes.attempt(self.template, chats, prompting, **variables)

    def _between(self, start: str, end: str, *messages: Message) -> str:
        text = self.try_render([QUESTION, *messages], tools=probes.TOOLS if messages[0].calls else None)
        return text.partition(start)[2].partition(end)[0]

    def _probe_enders(self, stops: set[str]) -> set[str]:
        """What follows a reply where no stop token does. If the model must end its turn so, it joins `stops`."""
        enders = set()
        inner = self._between(THOUGHT.text, probes.VALUE, reply(THOUGHT, call()), RESULT)
        answered = self._try_render([QUESTION, reply(THOUGHT, TEXT)], False)
        inner += answered.partition(THOUGHT.text)[2].partition(TEXT.text)[0]
        for follower in (
            said("user", "next"),
            said("system", "next"),
            said("developer", "next"),
            said("assistant", "next"),
        ):
            gap = self._between(TEXT.text, follower.text, reply(TEXT), follower)
            if (control := self.vocabulary.control_pattern.search(gap)) and not any_of(stops).search(gap):
                enders.add(control[0])
                if follower.role == "user" and control[0] not in inner:
                    stops.add(control[0])
        return enders

    def _probe_escaping(self, role: str) -> frozenset[str]:
        """The control spellings that the template itself breaks up with a space, in messages of a role."""
        text = " ".join(self.vocabulary.controls)
        conversations = {
            "system": [said("system", text), QUESTION],
            "user": [said("user", text)],
            "assistant": [QUESTION, said("assistant", text), QUESTION],
            "tool": [QUESTION, reply(call()), probes.result(text)],
        }
        rendered = self.try_render(conversations[role])
        return frozenset(s for s in self.vocabulary.controls if f"{s[0]} {s[1:]}" in rendered)


def read_tokenizer(files: ModelFiles) -> Tokenizer:
    # tokenizer.json is what the model was trained with. AutoTokenizer splits some text differently.
    path = files.folder / "tokenizer.json"
    if not path.exists():
        raise LongreinError(
            f"{files.folder} has no tokenizer.json. `AutoTokenizer.from_pretrained(...).save_pretrained(...)` "
            "writes one."
        )
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower class.
        raise LongreinError(f"{path} is not a tokenizer: {error}. Download the model again.") from error


def _template_source(files: ModelFiles, config: dict[str, Any], override: Path | None) -> str:
    if override:
        return read_text(override, "chat template")
    paths = {
        "default": files.folder / "chat_template.jinja",
        "tool_use": files.folder / TOOL_USE_TEMPLATE,
    }
    named = {name: read_text(path, "chat template") for name, path in paths.items() if path.exists()}
    if not named:
        given: Any = config.get("chat_template") or files.read_json("chat_template.json").get("chat_template")
        named = {entry["name"]: entry["template"] for entry in given} if isinstance(given, list) else {"default": given}
    if not named.get("default"):
        raise LongreinError(
            f"{files.folder} has no chat template. Use an instruction-tuned model, or give a Jinja file with "
            "--chat-template (`chat_template` in a config)."
        )
    return with_tool_use(named["default"], named["tool_use"]) if named.get("tool_use") else str(named["default"])
