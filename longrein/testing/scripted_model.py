"""A stand-in for a model, which plays a short task to any harness: a byte tokenizer, a template and a script."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from longrein.testing.scripted_engine import EngineExchange
from longrein.tokenizer_alignment.chat_model import ChatModel

FILE = "checked.txt"
PROMPT = f"Write the word hello into {FILE}."
_END, _TURN = "<|im_end|>", "<|im_start|>assistant\n"
_TEMPLATE = """\
{% if tools %}<|im_start|>system
<tools>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</tools><|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}{% for call in message.tool_calls %}

<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant

"""
"""It never rewrites an earlier turn, so that every branch is the harness's doing."""
_PLAIN_VALUES = {"integer": 1000, "number": 1000, "boolean": False, "array": [], "object": {}}


@dataclass(frozen=True)
class Call:
    """A call of the first tool whose name matches. Its other required arguments are made up."""

    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)


def shell(command: str) -> Call:
    return Call(r"(?i)bash|shell|exec_command|terminal|^run", {"command": command, "cmd": command})


def _keys(step: int, keystrokes: str | None) -> str:
    commands = [{"keystrokes": keystrokes + "\n", "duration": 0.5}] if keystrokes else []
    return json.dumps(
        {"analysis": f"Check step {step}.", "plan": "Go on.", "commands": commands, "task_complete": not commands}
    )


Line = Call | str
_WRITE, _READ = f"echo hello > {FILE}", f"cat {FILE} # café"
_SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_SCRIPTS: dict[str, list[Line]] = {
    "mini-swe-agent": list(map(shell, (_WRITE, _READ, _SUBMIT))),
    "aider": ["```\nA listing with no file name, which aider sends back.\n```", f"{FILE}\n```\nhello\n```"],
    "terminus-2": [_keys(1, _WRITE), _keys(2, _READ), _keys(3, None)],
}


def script_for(kind: str) -> list[Line]:
    return _SCRIPTS.get(kind, [shell(_WRITE), shell(_READ), "Done."])


def write_model(folder: Path) -> Path:
    alphabet = {character: i for i, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", _END])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END, "chat_template": _TEMPLATE}))
    (folder / "config.json").write_text("{}")
    return folder


@dataclass(frozen=True)
class ScriptedModel:
    """Speaks in Qwen's markup. It keeps no state, so a request that is sent again gets the same reply."""

    model: ChatModel
    lines: Sequence[Line]

    def __call__(self, exchange: EngineExchange) -> list[int]:
        prompt = self.model.vocabulary.decode(exchange.prompt)
        step = 1 + max(map(int, re.findall(r"Check step (\d+)\.", prompt)), default=0)
        return self.say(prompt, self.lines[min(step, len(self.lines)) - 1], f"Check step {step}.")

    def say(self, prompt: str, line: Line, label: str) -> list[int]:
        tools = [json.loads(text)["function"] for text in re.findall(r'(?m)^\{"type": "function", .*\}$', prompt)]
        if isinstance(line, str) and any(tool["name"] == "final_answer" for tool in tools):
            line = Call("final_answer", {"answer": line})
        thought = "<think>\nI know what to do.\n</think>\n\n"
        if isinstance(line, str):
            text = thought + (line if label in line else f"{label}\n\n{line}")
        elif tool := next((tool for tool in tools if re.search(line.tool, tool["name"])), None):
            call, opened = _spelled(tool, line.arguments, label), prompt.rpartition(_TURN)[2]
            text = call.removeprefix(opened.lstrip()) if opened else f"{thought}{label}\n{call}"
        else:
            language = "mswea_bash_command" if "```mswea_bash_command" in prompt else "bash"
            text = f"{thought}{label}\n\n```{language}\n{line.arguments.get('command')}\n```"
        return self.model.vocabulary.encode(text + _END).tolist()  # type: ignore[no-any-return]


def _spelled(tool: dict[str, Any], wanted: dict[str, Any], label: str) -> str:
    """With odd spacing and an escape, which only a harness that passes arguments on as text gives back."""
    schema = tool.get("parameters") or {}
    known = schema.get("properties", {})
    arguments = {name: _made_up(known.get(name, {})) for name in schema.get("required", ())}
    arguments |= {name: value for name, value in wanted.items() if name in known}
    for name in arguments.keys() & {"command", "cmd"}:
        arguments[name] = f"{arguments[name]} # {label}"  # A required call has no text to carry it.
    spelled = json.dumps(arguments, separators=(" ,", " :  "))
    return f'<tool_call>\n{{"name": "{tool["name"]}", "arguments": {spelled}}}\n</tool_call>'


def _made_up(schema: dict[str, Any]) -> Any:
    return schema["enum"][0] if schema.get("enum") else _PLAIN_VALUES.get(str(schema.get("type")), "a check")
