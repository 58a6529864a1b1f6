"""One conversation, held through each provider's own client. Each echoes a reply as its documentation says to."""

import json
import os
from dataclasses import dataclass

import anthropic
import openai
from google import genai
from google.genai import types

from tests.support.gateway import NO_CERTIFICATES
from tests.support.writer import TOOLS

SYSTEM = "Be brief."
FUNCTIONS = [tool["function"] for tool in TOOLS]


@dataclass
class Said:
    reasoning: str
    text: str
    calls: list
    """Each as (id, name, arguments)."""
    prompt_tokens: int
    id: str


class Client:
    def __init__(self, episode, stream, **options):
        self.url = episode["base_url"]
        self.key = episode["api_key"]
        self.stream = stream
        self.options = options
        self.root = self.url.removesuffix("/v1")
        self.history = []

    def openai(self):
        return openai.AsyncOpenAI(
            http_client=openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES),
            base_url=self.url,
            api_key=self.key,
            max_retries=0,
            _strict_response_validation=True,
            **self.options,
        )

    def user(self, text):
        self.history.append({"role": "user", "content": text})


class Chat(Client):
    async def complete(self, **request):
        if not self.stream:
            return await self.openai().chat.completions.create(**request)
        async with self.openai().chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return await stream.get_final_completion()

    async def ask(self):
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        reply = await self.complete(model="policy", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        self.history.append(message.model_dump())
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        reasoning = getattr(message, "reasoning_content", None) or ""
        return Said(reasoning, message.content or "", calls, reply.usage.prompt_tokens, reply.id)

    def results(self, calls, text):
        self.history += [{"role": "tool", "tool_call_id": call[0], "content": text} for call in calls]


class LiteLLM(Chat):
    provider = "openai"

    async def complete(self, **request):
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        import litellm

        base = {"anthropic": self.root, "gemini": f"{self.root}/v1beta"}.get(self.provider, self.url)
        request |= {"model": f"{self.provider}/policy", "api_base": base, "api_key": self.key, "max_retries": 0}
        request["tools"] = json.loads(json.dumps(request["tools"]))  # It edits what it is given.
        if not self.stream:
            return await litellm.acompletion(**request)
        stream = await litellm.acompletion(**request, stream=True, stream_options={"include_usage": True})
        return litellm.stream_chunk_builder([chunk async for chunk in stream])


class LiteLLMAnthropic(LiteLLM):
    provider = "anthropic"


class LiteLLMGemini(LiteLLM):
    provider = "gemini"


class LiteLLMResponses(LiteLLM):
    provider = "openai/responses"


class Responses(Client):
    def request(self):
        tools = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]
        return {"model": "policy", "instructions": SYSTEM, "input": self.history, "tools": tools}

    async def ask(self):
        if self.stream:
            async with self.openai().responses.stream(**self.request()) as stream:
                events = [event async for event in stream]
                reply = await stream.get_final_response()
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = await self.openai().responses.create(**self.request())
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]
        reasoning = "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.summary)
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
        return Said(reasoning, reply.output_text, calls, reply.usage.input_tokens, reply.id)

    async def count(self):
        return (await self.openai().responses.input_tokens.count(**self.request())).input_tokens

    def results(self, calls, text):
        self.history += [{"type": "function_call_output", "call_id": call[0], "output": text} for call in calls]


class Anthropic(Client):
    def client(self):
        return anthropic.AsyncAnthropic(
            http_client=anthropic.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES),
            base_url=self.root,
            api_key=self.key,
            max_retries=0,
            _strict_response_validation=True,
            **self.options,
        )

    def request(self):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS
        ]
        return {"model": "policy", "system": SYSTEM, "messages": self.history, "tools": tools}

    async def ask(self):
        if self.stream:
            async with self.client().messages.stream(**self.request(), max_tokens=4000) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await self.client().messages.create(**self.request(), max_tokens=4000)
        self.history.append({"role": "assistant", "content": reply.content})
        thinking = [block for block in reply.content if block.type == "thinking"]
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        assert all(block.signature for block in thinking) and (reply.stop_reason == "tool_use") == bool(calls)
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Said("".join(block.thinking for block in thinking), text, calls, reply.usage.input_tokens, reply.id)

    async def count(self):
        return (await self.client().messages.count_tokens(**self.request())).input_tokens

    def results(self, calls, text):
        blocks = [{"type": "tool_result", "tool_use_id": call[0], "content": text} for call in calls]
        self.history.append({"role": "user", "content": blocks})


class Gemini(Client):
    def client(self):
        options = {
            "base_url": self.root,
            "client_args": {"verify": NO_CERTIFICATES},
            "async_client_args": {"ssl": NO_CERTIFICATES},
        }
        self._client = genai.Client(api_key=self.key, http_options=options)
        return self._client.aio

    def user(self, text):
        self.history.append(types.UserContent(text))

    async def ask(self):
        declarations = [
            types.FunctionDeclaration(
                name=f["name"], description=f["description"], parameters_json_schema=f["parameters"]
            )
            for f in FUNCTIONS
        ]
        config = {"system_instruction": SYSTEM, "tools": [types.Tool(function_declarations=declarations)]}
        request = {"model": "policy", "contents": self.history, "config": config}
        models = self.client().models
        if self.stream:
            chunks = [chunk async for chunk in await models.generate_content_stream(**request)]
        else:
            chunks = [await models.generate_content(**request)]
        self.history += (contents := [chunk.candidates[0].content for chunk in chunks])
        parts = [part for content in contents for part in content.parts]
        reasoning, text = ("".join(p.text or "" for p in parts if bool(p.thought) is on) for on in (True, False))
        calls = [(call.id, call.name, call.args) for part in parts if (call := part.function_call)]
        assert chunks[-1].candidates[0].finish_reason == "STOP"
        return Said(reasoning, text, calls, chunks[-1].usage_metadata.prompt_token_count, chunks[-1].response_id)

    def results(self, calls, text):
        parts = [types.Part.from_function_response(name=call[1], response={"output": text}) for call in calls]
        self.history.append(types.UserContent(parts))


FOUR = [Chat, Responses, Anthropic, Gemini]
