"""What a text environment is, and how its methods become tools."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, get_type_hints

import pydantic

F = TypeVar("F", bound=Callable[..., Any])
Observation = str | list[dict[str, Any]]
"""What the model sees next: the text of a user's message, or a list of chat messages."""


@dataclass(frozen=True)
class Step:
    """An environment's answer to one action of the model."""

    observation: Observation = ""
    """What the model sees next: the text of a user's message, or a list of chat messages."""
    reward: float = 0.0
    """The reward for this action. An episode's reward is the sum over its steps."""
    done: bool = False
    """Whether the episode is over."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Figures of your own. The last value of each name is reported."""


class Env(Protocol):
    """A text environment, of which one is made for each episode.

    Any method may be async, and `close` is called at the end if there is one. Methods that are marked with `tool` are
    offered to the model. It may have `reward_range`, a pair of the lowest and the highest reward of an episode, which
    is (0, 1) by default.
    """

    def reset(self) -> Observation | Awaitable[Observation]:
        """Start the episode, and return what the model sees first."""

    def step(self, text: str) -> Step | Awaitable[Step]:
        """Take the text of a reply that calls no tool, and return what follows."""


def tool(method: F) -> F:
    """Offer an environment's method to the model as a tool.

    Its docstring and type hints describe it to the model. It may return a `Step`, or any value to be shown as text.
    """
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class EnvTool:
    """A method that is marked with `tool`, and a pydantic model that checks its arguments."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        hints = get_type_hints(method, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(method).parameters.items():
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (hints.get(name, str), default)
        self.arguments = pydantic.create_model(method.__name__, __config__={"extra": "forbid"}, **fields)

    def as_chat(self) -> dict[str, Any]:
        """Return the tool as an item of `tools` in a chat request."""
        schema = self.arguments.model_json_schema()
        for titled in (schema, *schema["properties"].values()):
            titled.pop("title", None)
        function = {
            "name": self.method.__name__,
            "description": inspect.getdoc(self.method) or "",
            "parameters": schema,
        }
        return {"type": "function", "function": function}


def tools_of(env: object) -> dict[str, EnvTool]:
    """Return an environment's tools by name."""
    marked = inspect.getmembers(type(env), lambda member: getattr(member, "is_tool", False))
    return {name: EnvTool(getattr(env, name)) for name, _ in marked}


async def call_and_await(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a function, async or not. Each episode has its own thread, so blocking it holds up no other."""
    result = function(*arguments, **keywords)
    return await result if inspect.isawaitable(result) else result
