"""All that the gateway knows of a model: its vocabulary, its chat template and its response format."""

import json
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer

from longrein.models.files import TOOL_USE_TEMPLATE, ModelFiles
from longrein.models.tokenizer import read_tokenizer
from longrein.runtime.files import read_text
from longrein.telemetry.logs import warn_once
from longrein.tokenizer_alignment import probes
from longrein.tokenizer_alignment.format_detection import FormatDetector
from longrein.tokenizer_alignment.probes import QUESTION, RESULT, TEXT, THOUGHT, call, reply
from longrein.tokenizer_alignment.settings import TemplateSettings
from longrein.tokenizer_alignment.template import ChatTemplate, TemplateMessage, TemplateVariables, with_tool_use
from longrein.tokenizer_alignment.template_traits import TemplateTraits
from longrein.tokenizer_alignment.vocabulary import Vocabulary, any_of
from longrein.types.errors import LongreinError, RequestError
from longrein.types.messages import Message, Role, TemplateArgs

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ROLES_AFTER_A_REPLY: tuple[Role, ...] = ("user", "system", "developer", "assistant")


class ChatModel:
    """A model's tokenizer and chat template, and what probing them at start-up has shown. It has no weights."""

    def __init__(
        self,
        *,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        eos_ids: set[int],
        vocab_size: int,
        response_template: dict[str, Any] | None = None,
        arguments: TemplateVariables | None = None,
    ) -> None:
        self.template = template
        self.vocab_size = vocab_size
        """The rows of the model's embedding. An id outside them kills SGLang."""
        self.traits = TemplateTraits.probe(template)
        # Some templates put their tags together from pieces, so that only a rendering shows them.
        sample = self.try_render([QUESTION, reply(THOUGHT, call()), RESULT], {"tools": probes.TOOLS})
        self.vocabulary = Vocabulary(tokenizer, template.source + sample)

        controls = self.vocabulary.controls
        eos_token = template.special_tokens.get("eos_token")
        eos_tokens = {token for token, token_id in controls.items() if token_id in eos_ids or token == eos_token}
        stop_tokens, end_of_turn_tokens = self._probe_turn_ends(eos_tokens)
        detector = FormatDetector(self.try_render, self.vocabulary, eos_ids | {controls[t] for t in stop_tokens})
        self._detected = detector.detect(template.source, response_template, self.traits)
        self.format = self._detected.format
        if self.format.call_style and self.format.call_style.stop in controls:
            stop_tokens.add(str(self.format.call_style.stop))
        self.stop_ids = sorted(eos_ids | {controls[token] for token in stop_tokens})
        self.stop_pattern = any_of(stop_tokens)
        self.end_of_turn_pattern = any_of(stop_tokens | end_of_turn_tokens)
        """The control tokens that can follow the model's turn in a prompt. Some of them it does not stop on."""
        after_call = self._rendered_between(probes.VALUE, RESULT.text, reply(call()), RESULT)
        self.ends_calls = self.end_of_turn_pattern.search(after_call) is not None
        """Whether the end of a turn with calls can be found in a prompt."""

        self._unescaped_controls = self._probe_unescaped_controls()
        self.settings = TemplateSettings(template, arguments or {}, can_reason=self.format.reasoning is not None)
        self._parsed_args = WeakKeyDictionary[TemplateArgs, TemplateVariables]()
        """A run's episodes share their tools, which can be most of a prompt. They are kept while an episode is."""

    @classmethod
    def load(
        cls, files: ModelFiles, chat_template: Path | None = None, arguments: TemplateVariables | None = None
    ) -> Self:
        """Read a model's folder. `chat_template` replaces its own, and `arguments` are `chat_template_kwargs`."""
        tokenizer = read_tokenizer(files)
        config = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
        return cls(
            tokenizer=tokenizer,
            template=ChatTemplate(_template_source(files, config, chat_template), _special_tokens(config)),
            eos_ids=files.eos_ids,
            vocab_size=files.text_config.get("vocab_size") or tokenizer.get_vocab_size(),
            response_template=config.get("response_template"),
            arguments=arguments,
        )

    def require_readable_replies(self) -> Self:
        """Raise unless the model's replies can be parsed. Serving needs that, and SFT or an audit does not."""
        if self._detected.chat_problem:
            raise LongreinError(
                f"This model cannot be served for chat: {self._detected.chat_problem}. Check `eos_token_id` in its "
                "generation config, or give it another chat template, or a `response_template` in its tokenizer config."
            )
        if (self.traits.arguments or self.traits.call_error) and self.format.call_style is None:
            warn_once(f"Requests with `tools` will be refused: {self._detected.calls_problem}.")
        return self

    def variables(self, template_args: TemplateArgs, moment: float) -> TemplateVariables:
        """Return what the template gets besides the messages, with its clock stopped at `moment`."""
        parsed = self._parsed_args.get(template_args)
        if parsed is None:
            parsed = self._parse_args(template_args)
            self._parsed_args[template_args] = parsed
        return parsed | self.template.clock_at(moment)

    def to_template_message(self, message: Message) -> TemplateMessage:
        """Convert a message to the form that the template takes, with any control token in it escaped."""
        for part in self.traits.lost_from(message):
            warn_once(f"This model's chat template leaves out {part}, which a request has.")
        plain = self.traits.to_template_message(message)
        escaped: TemplateMessage = self.vocabulary.escape(plain)
        keep = self._unescaped_controls.get(message.role)
        if keep and escaped["content"] != plain["content"]:
            escaped["content"] = self.vocabulary.escape(plain["content"], keep)
        return escaped

    def render(
        self, messages: list[TemplateMessage], variables: TemplateVariables, *, add_generation_prompt: bool = True
    ) -> str:
        """Render messages from `to_template_message`, or raise a `RequestError` if the template refuses them."""
        self.traits.check_shown(messages, variables.get("tools"))
        arranged = self.traits.arrange(messages)
        return self.template.render(arranged, variables, add_generation_prompt=add_generation_prompt)

    def try_render(
        self, messages: list[Message], variables: TemplateVariables, *, add_generation_prompt: bool = True
    ) -> str:
        """Render probe messages with no escaping, or return "" if the template refuses them."""
        arranged = self.traits.arrange([self.traits.to_template_message(message) for message in messages])
        return self.template.try_render(arranged, variables, add_generation_prompt=add_generation_prompt)

    def _parse_args(self, template_args: TemplateArgs) -> TemplateVariables:
        kwargs = json.loads(template_args.template_kwargs)
        tools = json.loads(template_args.tools)
        for name in kwargs:
            if name not in self.template.source:
                warn_once(f"A request sets {name!r:.80}, which this model's chat template does not use.")
        if tools and self.format.call_style is None:
            raise RequestError(
                f"`tools` cannot be honoured: {self._detected.calls_problem}. Have the harness use text, or give "
                "the model another chat template or a response_template.",
                param="tools",
            )
        if tools and not self.traits.shows_tools:
            warn_once("This model's chat template does not show `tools`. Describe them in the system prompt.")
        return dict(self.vocabulary.escape({**kwargs, "tools": tools}))

    def _rendered_between(self, start: str, end: str, *messages: Message) -> str:
        tools = probes.TOOLS if messages[0].calls else None
        return _between(start, end, self.try_render([QUESTION, *messages], {"tools": tools}))

    def _probe_turn_ends(self, eos_tokens: set[str]) -> tuple[set[str], set[str]]:
        """Find the tokens that stop a reply, and those that follow one in a prompt where no stop token does.

        One of the latter is a stop token too if it comes before the user's turn and never inside a reply.
        """
        answered = self.try_render([QUESTION, reply(THOUGHT, TEXT)], {}, add_generation_prompt=False)
        inside_reply = self._rendered_between(THOUGHT.text, probes.VALUE, reply(THOUGHT, call()), RESULT)
        inside_reply += _between(THOUGHT.text, TEXT.text, answered)
        stop_tokens = set(eos_tokens)
        end_of_turn_tokens = set()
        for role in _ROLES_AFTER_A_REPLY:
            next_message = Message.of_text(role, "next")
            gap = self._rendered_between(TEXT.text, next_message.text, reply(TEXT), next_message)
            control = self.vocabulary.control_pattern.search(gap)
            if control is None or any_of(stop_tokens).search(gap):
                continue
            end_of_turn_tokens.add(control[0])
            if role == "user" and control[0] not in inside_reply:
                stop_tokens.add(control[0])
        return stop_tokens, end_of_turn_tokens

    def _probe_unescaped_controls(self) -> dict[Role, frozenset[str]]:
        """Find the control tokens that must reach the template as they are, in the content of each role.

        They are those that the template itself breaks up with a space. In an assistant's text they are also the
        delimiters of reasoning, which templates look for in order to cut off reasoning that came inline.
        """
        controls = self.vocabulary.controls
        text = " ".join(controls)
        conversations: dict[Role, list[Message]] = {
            "system": [Message.of_text("system", text), QUESTION],
            "user": [Message.of_text("user", text)],
            "assistant": [QUESTION, Message.of_text("assistant", text), QUESTION],
            "tool": [QUESTION, reply(call()), probes.result(text)],
        }
        unescaped = {}
        for role, conversation in conversations.items():
            rendered = self.try_render(conversation, {})
            unescaped[role] = frozenset(token for token in controls if f"{token[0]} {token[1:]}" in rendered)
        reasoning = self.format.reasoning
        if reasoning and reasoning.open:
            delimiters = self.vocabulary.control_pattern.findall(f"{reasoning.open} {reasoning.close}")
            unescaped["assistant"] |= frozenset(delimiters)
        return unescaped


def _between(start: str, end: str, text: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    special_tokens = {}
    for name in _SPECIAL_TOKENS:
        token = config.get(name)
        if token:
            special_tokens[name] = token["content"] if isinstance(token, dict) else token
    return special_tokens


def _template_source(files: ModelFiles, config: dict[str, Any], override: Path | None) -> str:
    if override:
        return read_text(override, "chat template")
    templates = _named_templates(files, config)
    if not templates.get("default"):
        raise LongreinError(
            f"{files.folder} has no chat template. Use an instruction-tuned model, or give a Jinja file with "
            "--chat-template (`chat_template` in a config)."
        )
    if templates.get("tool_use"):
        return with_tool_use(templates["default"], templates["tool_use"])
    return templates["default"]


def _named_templates(files: ModelFiles, config: dict[str, Any]) -> dict[str, str]:
    """Read a model's templates from its Jinja files, or else from the older places in its JSON files."""
    paths = {"default": files.folder / "chat_template.jinja", "tool_use": files.folder / TOOL_USE_TEMPLATE}
    templates = {name: read_text(path, "chat template") for name, path in paths.items() if path.exists()}
    if templates:
        return templates
    in_json: Any = config.get("chat_template") or files.read_json("chat_template.json").get("chat_template")
    if isinstance(in_json, list):
        return {entry["name"]: entry["template"] for entry in in_json}
    return {"default": in_json}
