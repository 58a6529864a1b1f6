"""Everything in the SDKs' request types is honoured, is refused, or is on the docs' list of what has no effect.

A value is sent for each field, item, block and tool. It counts as honoured if it changes what the engine gets, what is
stored or what the client gets back. `sdk_types/` has the verdicts, so that a new release of an SDK shows what is new.
To take one in, raise its pin in pyproject.toml, run this with `--write-docs`, and read the difference.
"""

import json
import re
from pathlib import Path

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from google.genai import errors as google
from google.genai import types as genai
from openai.types import completion_create_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import TypedDict

from tests.support.clients import Gemini
from tests.support.gateway import user
from tests.support.sdk_types import NO_EFFECT, NOT_SENT, REFUSED, Walk

HERE = Path(__file__).parent
CALL = '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>'
REPLY = f"<think>\nSo.\n</think>\n\nWell.\n{CALL}\n{CALL}"
NAMES = ["run", "look_up"]
SCHEMA = {"type": "object", "properties": {}}
TALK = [user("Go."), user("So?")]
HEADERS = ("betas", "user_profile_id", "workspace_id")
"""The SDKs send these as headers."""
AS_IF_LEFT_OUT = r"(format<text>|thread<create>|<tool>\.disable_parallel_tool_use|\.type)$"
"""Values that ask for what a request gets anyway."""
IN_PLACE_OF_MEDIA = r"<(tool_result|\w+_output)>.*<(image|input_\w+|document>\.source)|function_response\.parts"
"""A line stands for these, whatever they hold."""
SHOWN_ALREADY = r"<tool_search_tool_\w+>\.|<tool_search_output>.*\.defer_loading"
"""The settings of a search whose tools are all shown, and the mark on a tool that has been found."""


class Observer:
    """Sends requests to one episode, and tells all that each led to."""

    def __init__(self, rig, episode, route):
        self.rig = rig
        self.episode = episode
        self.route = route
        self._seen = {}
        rig.engine.script = self._reply

    def _reply(self, exchange):
        """Two calls, of which the gateway may have written the start."""
        _, opened, written = self.rig.decode(exchange.prompt[-40:]).rpartition("assistant")[2].partition("<tool_call>")
        rest = f"{CALL}\n{CALL}".removeprefix(opened + written) if opened else REPLY
        return self.rig.encode(rest + "<|im_end|>")

    async def post(self, route, request):
        return await self.rig.request("POST", route, request, self.episode["api_key"])

    async def __call__(self, request):
        if (key := repr(request)) not in self._seen:
            self._seen[key] = await self._observe(request)
        return self._seen[key]

    async def _observe(self, request):
        self.rig.engine.log.clear()
        reply = await self.send(request)
        if reply in (REFUSED, NOT_SENT):
            assert not self.rig.engine.log
            return reply
        tree = self.rig.gateway.episodes.live[self.episode["id"]].tree
        stored = None if tree.turns[-1].request.raw else tree.conversation(tree.turns[-1])
        asked = [(exchange.prompt, exchange.params) for exchange in self.rig.engine.log]
        return repr((asked, stored, re.sub(r'"(\w*id|created\w*|\w*ignature)": ?("[^"]*"|\d+)', "", reply)))

    async def send(self, request):
        status, reply = await self.post(self.route, request)
        if status == 200 and request.get("stream"):  # How it is cut into chunks varies.
            return str("total_tokens" in reply)
        if status == 200:
            return json.dumps(reply.get("output", reply))  # A response also repeats its request.
        assert status in (400, 404) and reply["error"]["message"], (request, reply)
        if "/messages" in self.route:
            assert reply["type"] == "error" and reply["error"]["type"].endswith("_error")
        else:
            assert reply["error"].keys() == {"message", "type", "param", "code"}
        return REFUSED


class GeminiObserver(Observer):
    """Through the SDK, since it moves the fields of its types about before it sends them."""

    def __init__(self, rig, episode):
        super().__init__(rig, episode, None)
        self._owner = Gemini(episode, False)
        self._models = self._owner.client().models

    async def send(self, request):
        config = json.loads(json.dumps(request, default=bytes.decode))  # The SDK edits what it is given.
        try:
            reply = await self._models.generate_content(model="x", contents=config.pop("contents"), config=config)
        except google.ClientError as error:
            assert (error.code, error.status) == (400, "INVALID_ARGUMENT") and error.message
            return REFUSED
        except ValueError as error:
            assert re.search("only supported in|not supported", str(error)), request
            return NOT_SENT
        return json.dumps([candidate.model_dump(mode="json") for candidate in reply.candidates])


def check(name, verdicts, request):
    path = HERE / "sdk_types" / f"{name}.txt"
    text = "".join(f"{key}: {value}\n" for key, value in verdicts.items())
    if request.config.getoption("write_docs"):
        path.write_text(text)
    assert text.splitlines() == path.read_text().splitlines()
    page = (HERE.parents[1] / "docs/reference/protocols.md").read_text()
    listed = set(re.findall(r"`([\w.]+)`", page.partition("## What has no effect")[2].partition("\n## ")[0]))
    without_effect = [key for key, verdict in verdicts.items() if verdict == NO_EFFECT]
    explained = "|".join([AS_IF_LEFT_OUT, IN_PLACE_OF_MEDIA, SHOWN_ALREADY])
    unexplained = [key for key in without_effect if not re.search(explained, key)]
    last_words = {key: re.findall(r"\w+", re.sub(r"\(\w+\)", "", key)) for key in unexplained}
    unlisted = [key for key, words in last_words.items() if not listed & set(words[-2 if ">" in key[-1] else -1 :])]
    assert not unlisted, "These have no effect, and docs/reference/protocols.md does not say so:\n" + "\n".join(
        unlisted
    )


async def streamed(walk, request_type):
    walk.base = walk.base | {"stream": True}
    return await walk.verdicts(request_type, only=["stream_options"])


async def test_chat_completions(qwen_rig, request):
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
    samples = {
        r"tool_choice.*\.name": NAMES,
        r"allowed_tools\.tools": [[{"type": "function", "function": {"name": name}}] for name in NAMES],
        r"logit_bias": [{"3": 1}],
        r"^model": NAMES,
        r"response_format<json_schema>\.json_schema!": {"schema": SCHEMA},
        r"<assistant>!": {"content": "alpha"},
    }
    base = {"messages": TALK, "tools": tools, "logprobs": True}
    walk = Walk(Observer(qwen_rig, await qwen_rig.open(), "/v1/chat/completions"), base, samples, ["stream_options"])
    request_type = chat_params.CompletionCreateParamsBase
    check("chat_completions", await walk.verdicts(request_type) | await streamed(walk, request_type), request)


async def test_completions(qwen_rig, request):
    observe = Observer(qwen_rig, await qwen_rig.open(), "/v1/completions")
    walk = Walk(observe, {"prompt": "Go."}, {"logit_bias": [{"3": 1}]}, ["stream_options"])
    request_type = completion_create_params.CompletionCreateParamsBase
    check("completions", await walk.verdicts(request_type) | await streamed(walk, request_type), request)


async def responses_walk(rig):
    observe = Observer(rig, await rig.open(), "/v1/responses")
    _, earlier = await observe.post("/v1/responses", {"input": "Earlier."})
    held = [(await observe.post("/v1/conversations", {"items": [user(text)]}))[1]["id"] for text in "ABC"]
    samples = {
        r"^previous_response_id": [earlier["id"]],
        r"^conversation": held[:1],
        r"^conversation\S*\.id": held[1:],
        r"^model": NAMES,
        r"tool_choice.*\.name": NAMES,
        r"<allowed_tools>\.tools": [[{"type": "function", "name": name}] for name in NAMES],
        r"<(tool_search|tool_search_call|tool_search_output)>!": {"execution": "client"},
        r"<reasoning>!": {"summary": [{"type": "summary_text", "text": "Hm."}]},
    }
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in NAMES]
    search = {"type": "tool_search", "execution": "client", "description": "Finds."}
    return Walk(observe, {"input": TALK, "tools": [search, *tools]}, samples)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("responses", response_create_params),
        pytest.param("responses_beta", beta_response_params, marks=pytest.mark.slow),
    ],
    ids=["responses", "beta"],
)
async def test_responses(qwen_rig, request, name, module):
    walk = await responses_walk(qwen_rig)
    request_type = module.ResponseCreateParamsBase
    walk.skipped = [*HEADERS, "tool_choice"]
    verdicts = await walk.verdicts(request_type)
    walk.base = walk.base | {"tools": [*walk.base["tools"], {"type": "shell"}, {"type": "apply_patch"}]}
    check(name, verdicts | await walk.verdicts(request_type, only=["tool_choice"]), request)


async def anthropic_walk(rig):
    observe = Observer(rig, await rig.open(), "/v1/messages")
    threads = [{"messages": [user(text)], "thread": {"type": "create"}} for text in "AB"]
    samples = {
        r"<continue>\.previous_message_id": [(await observe.post("/v1/messages", body))[1]["id"] for body in threads],
        r"(tool_choice<tool>|tool<tool_reference>)\.name": NAMES,
        r"<document>!": {"source": {"type": "text", "media_type": "text/plain", "data": "alpha"}},
        r"^messages\[\]<system>!": {"content": "alpha"},
        r"<thinking_turns>\.value": [1, 2],
        r"^model": NAMES,
    }
    tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
    tools.append({"name": "hidden", "input_schema": SCHEMA, "defer_loading": True})
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}
    base = {"messages": [*TALK, thought, TALK[0], thought, TALK[1]], "tools": tools, "max_tokens": 900}
    return Walk(observe, base, samples, (*HEADERS, "thread"))


@pytest.mark.parametrize(
    ("name", "module"),
    [("messages", message_create_params), pytest.param("beta", beta_create_params, marks=pytest.mark.slow)],
    ids=["messages", "beta"],
)
async def test_anthropics_messages(qwen_rig, request, name, module):
    walk = await anthropic_walk(qwen_rig)
    verdicts = await walk.verdicts(module.MessageCreateParamsBase)
    if name == "beta":
        walk.base = {"messages": TALK}  # A request that continues a thread may have no tools.
        verdicts |= await walk.verdicts(module.MessageCreateParamsBase, only=["thread"])
    check(f"anthropic_{name}", verdicts, request)


@pytest.mark.parametrize(
    ("make_walk", "route", "request_type"),
    [
        (responses_walk, "/v1/responses/input_tokens", input_token_count_params.InputTokenCountParams),
        (anthropic_walk, "/v1/messages/count_tokens", message_count_tokens_params.MessageCountTokensParams),
        pytest.param(
            anthropic_walk,
            "/v1/messages/count_tokens",
            beta_count_params.MessageCountTokensParams,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["responses", "messages", "beta"],
)
async def test_a_count_reads_a_request_as_a_call_does(qwen_rig, make_walk, route, request_type):
    walk = await make_walk(qwen_rig)
    observer = walk.observe
    counts = set()

    async def count_and_call(request):
        status, count = await observer.post(route, request)
        if await observer.send(request) == REFUSED:
            assert status in (400, 404), request
            return REFUSED
        assert count["input_tokens"] == len(qwen_rig.engine.log[-1].prompt), request
        counts.add(count["input_tokens"])
        return str(count)

    walk.observe = count_and_call
    walk.descends = False
    await walk.verdicts(request_type)
    assert len(counts) > 10


class GeminiContents(TypedDict, total=False):
    """The SDK turns the other forms of these, such as a text or a file, into this one."""

    contents: list[genai.ContentDict]
    system_instruction: genai.ContentDict


async def test_gemini(qwen_rig, request):
    tools = [{"function_declarations": [{"name": name} for name in NAMES]}]
    properties = {name: {"type": "STRING"} for name in NAMES}
    samples = {
        r"\.role": ["user", "model"],
        r"allowed_function_names": [NAMES[:1], NAMES],
        r"response_mime_type": ["application/json", "text/x.enum"],
        r"response_modalities": [["TEXT"], ["IMAGE"]],
        r"(function_declarations\[\]|function_call|function_response)!": {"name": "alpha"},
        r"(SchemaDict\)|parameters|\]\.response)!": {"type": "OBJECT", "properties": properties},
        r"^(contents\[\]|system_instruction)\.parts\[\]!": {"text": "alpha"},
        r"top_k|thinking_budget": [0, 5],
        r"\.property_ordering": [NAMES, NAMES[::-1]],
        r"\.(defs|properties)": [{name: {"type": "STRING"}} for name in NAMES],
    }
    contents = [{"role": "user", "parts": [{"text": text}]} for text in ("Go.", "So?")]
    observe = GeminiObserver(qwen_rig, await qwen_rig.open())
    verdicts = {}
    for role in ("user", "model"):
        walk = Walk(observe, {"contents": contents}, samples | {r"^contents\[\]!": {"role": role}})
        role_verdicts = await walk.verdicts(GeminiContents, only=["contents"])
        verdicts |= {key.replace("[]", f"[]<{role}>", 1): value for key, value in role_verdicts.items()}
    walk = Walk(observe, {"contents": contents}, samples | {"^system_instruction!": contents[0]})
    verdicts |= await walk.verdicts(GeminiContents, only=["system_instruction"])
    on_the_client = ("http_options", "should_return_http_response", "automatic_function_calling")
    skipped = (*on_the_client, "automatic_continuation", "system_instruction")
    walk = Walk(observe, {"contents": contents, "tools": tools}, samples, skipped)
    check("gemini", verdicts | await walk.verdicts(genai.GenerateContentConfigDict), request)
