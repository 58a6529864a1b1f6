"""Random conversations through a real gateway, with promises 1 and 2 checked from outside at every call.

Every piece of text carries a nonce of its own, so a part that vanishes, repeats or comes back is seen.
"""

import copy
import itertools
import json
import random
import re

import jinja2

from longrein.tokenizer_alignment.vocabulary import shared_length
from longrein.types import messages as core_messages
from longrein.types.messages import Message, Reasoning, Text, ToolCall
from tests.support.gateway import assert_trained_is_sampled, assistant, user
from tests.support.writer import TOOLS, tool

NONCE = re.compile(r"zq\d+qz")
CALL_ID = re.compile(r"sampled\d\d|renamed\d\d|functions\.\w+:\d+")
WORDS = ["the", "list", "café", "🐎", "a  b", "x\ny", "12", '"q"', "{", "\\n", "你好"]


class Conversation:
    """A harness and a model. `echo` is how the harness always sends a reply back, and `CHANGES` what it may do."""

    def __init__(self, rig, writer, seed, *, echo=(), tools=True, users=True, variables=None):
        self.rig, self.writer, self.rng, self.echo, self.users = rig, writer, random.Random(seed), set(echo), users
        self.model = rig.policy.model
        self.asked = variables or {}
        # The template gets a request's `enable_thinking` under its own names for it.
        request = core_messages.Conversation((), core_messages.TemplateArgs(template_kwargs=json.dumps(self.asked)))
        self.variables = json.loads(self.model.settings.applied_to(request).template_args.template_kwargs)
        self.tools = list(TOOLS) if tools and self.model.format.call_style else None
        self.numbers, self.first = itertools.count(), len(rig.engine.log)
        self.messages = [{"role": "system", "content": self.words()}] * self.rng.randint(0, 1) + [user(self.words())]
        self.ids = set()
        self.bodies = []
        self.keeps_prefix = True
        self.unfinished = False
        self.written = ""

    def words(self, *awkward):
        return " ".join([*self.rng.choices(WORDS, k=2), *awkward, f"zq{next(self.numbers)}qz"])

    def quoted_controls(self):
        # Left out are those that templates look for in a message, and then treat it as something else.
        control_texts = [s for s in self.model.vocabulary.controls if not re.search("tool_response|image", s)]
        return self.words(*self.rng.choices(control_texts, k=2))

    async def converse(self, turns, changes=()):
        self.episode = await self.rig.open()
        for _ in range(turns):
            before = copy.deepcopy(self.messages)
            if changes and self.rng.random() < 0.5:
                await self.rng.choice(changes)(self)
            if not await self.exchange():
                self.messages = before
        sequences = (await self.rig.read(self.episode))["sequences"]
        assert_trained_is_sampled(sequences, self.rig.engine.log[self.first :])
        assert len(self.rig.engine.log) - self.first >= turns // 3
        return len(sequences)

    async def exchange(self, **how):
        reply = await self.call(self.messages, **how)
        if reply is not None:
            self.messages += [echoed := self.echoed(reply), *self.answers(echoed)]
        return reply

    async def call(self, messages, *, blank=False, tools=True, **fields):
        tools = self.tools if tools else None
        rng = self.rng
        count = rng.choice([0, 1, 1, 2] if self.users else [1, 1, 2]) if tools else 0
        if self.model.format.call_style and self.model.format.call_style.name in ("harmony", "llama"):
            count = min(count, 1)  # Their turn ends with a call.
        calls = [(rng.choice(["run", "look_up"]), {"command": self.words(), "seconds": 2}) for _ in range(count)]
        text = self.words() if not calls or (self.users and rng.random() < 0.4) else ""
        first_id = 2 * len(self.bodies) % 100  # Solar's template finds a result's tool by the id that the model wrote.
        body, end_token = self.writer.write(self.words(), text, calls, first_id=first_id, **self.variables)
        ids = [] if blank else self.split(body)
        self.rig.replies[:] = [[*ids, self.model.vocabulary.tokenizer.token_to_id(end_token)]]
        status, answer = await self.rig.chat(
            self.episode, messages, tools=tools, chat_template_kwargs=self.asked, **fields
        )
        self.took = status == 200
        try:
            expected = self.render(messages, tools)
        except (jinja2.TemplateError, TypeError) as error:
            assert not self.took or self.rig.run.record().history == "sampled", f"transformers refuses it: {error}"
            expected = None
        if status != 200:
            assert status == 400 and (expected is None or "would leave out" in answer["error"]["message"]), answer
            return None
        exchange = self.rig.engine.log[-1]
        reply = answer["choices"][0]["message"]
        if self.rig.run.record().history == "sent":
            self.check_text(exchange.prompt, expected, messages)
        self.keeps_prefix &= (expected or "").startswith(self.written)
        self.written = f"{expected}{body}{end_token}"
        self.bodies.append([sampled.token for sampled in exchange.output if sampled.token not in self.model.stop_ids])
        self.ids.update(call["id"] for call in reply.get("tool_calls", ()))
        self.unfinished |= blank or "max_tokens" in fields
        return reply

    def split(self, text):
        """Ids for the text that its tokenizer would not choose."""
        tokenizer = self.model.vocabulary.tokenizer
        ids = []
        for token in tokenizer.encode(text, add_special_tokens=False).ids:
            piece = tokenizer.id_to_token(token)
            letters = [tokenizer.token_to_id(letter) for letter in piece]
            ids += letters if piece[1:].isalpha() and None not in letters and self.rng.random() < 0.5 else [token]
        return ids

    def render(self, messages, tools):
        """By transformers. A reply that came back with the same meaning may keep the model's own spelling."""
        live = self.rig.gateway.episodes.live[self.episode["id"]]
        chats = []
        history = live.session(self.rig.policy).history
        nodes = history.find(live.tree.conversation(live.tree.turns[-1])).since() if self.took else []
        for message, node in itertools.zip_longest(map(parsed, messages), nodes):
            if node and node.sampled_turn and meaning(sampled := node.sampled_turn.reply) == meaning(message):
                calls = [ToolCall(a.id, b.name, b.arguments) for a, b in zip(message.calls, sampled.calls, strict=True)]
                message = Message("assistant", (Reasoning(sampled.reasoning), Text(sampled.text), *calls))
            chats.append(self.model.traits.to_template_message(message))
        return self.writer.render(self.model.traits.arrange(chats), tools=tools, **self.variables)

    def check_text(self, prompt, expected, messages):
        """Outside the model's own turns the texts are equal, and inside each they hold the same parts."""
        decode = self.model.vocabulary.decode
        tokenizer = self.model.vocabulary.tokenizer
        actual = self.without_ids(decode(prompt))
        # SentencePiece decodes no ids at all to some texts, so those are compared after a round trip.
        wanted = [
            self.without_ids(t) for t in (expected, decode(tokenizer.encode(expected, add_special_tokens=False).ids))
        ]
        assert any(self.agree(actual, text) for text in wanted), difference(actual, wanted[0])
        for message in messages:
            if message["role"] != "assistant":
                assert set(NONCE.findall(json.dumps(message))) <= set(NONCE.findall(actual)), "a message has vanished"
        control_pattern = self.model.vocabulary.control_pattern
        texts = [m["content"] for m in messages if m["role"] != "assistant"]
        in_messages = sum(len(control_pattern.findall(text)) for text in texts if text in actual)
        controls = set(self.model.vocabulary.controls.values())
        assert sum(token in controls for token in prompt) <= len(control_pattern.findall(actual)) - in_messages

    def own_turns(self, actual):
        texts = (self.without_ids(self.model.vocabulary.decode(body)) for body in self.bodies)
        return [text for text in texts if NONCE.search(text) and text in actual]

    def agree(self, actual, expected):
        if actual == expected:
            return True
        sampled_turns = self.own_turns(actual)
        pieces = re.split(f"({'|'.join(map(re.escape, sampled_turns)) or '(?!)'})", actual)
        pattern = re.escape(pieces[0])
        for turn, context in zip(pieces[1::2], pieces[2::2], strict=True):
            nonces = NONCE.findall(turn)
            filler = r"(?:(?!zq\d+qz).)*?"
            pattern += f"(?>{filler}(?:{'|'.join(nonces)})){{{len(nonces)}}}{filler}{re.escape(context)}"
        return bool(re.fullmatch(pattern, expected, re.DOTALL))

    def without_ids(self, text):
        if self.unfinished:  # A blank or cut turn has no nonce to find it by, and keeps its own whitespace.
            text = re.sub(rf"\s*({self.model.vocabulary.control_pattern.pattern})\s*", r"\1", text)
        return CALL_ID.sub("ID", re.sub("|".join(self.ids) or "(?!)", "ID", text))

    def echoed(self, reply):
        message = copy.deepcopy(reply)
        if "trim" in self.echo:
            message |= {key: message[key].strip() for key in ("content", "reasoning_content") if message.get(key)}
        if "parts" in self.echo and message["content"]:
            message["content"] = [{"type": "text", "text": t} for t in re.split("(?<=.)\n(?=.)", message["content"])]
        if not message["content"]:
            message |= self.rng.choice([{"content": None}, {"content": ""}])
            if self.rng.random() < 0.3:
                del message["content"]
        if "drop reasoning" in self.echo:
            message.pop("reasoning_content", None)
        if "field name" in self.echo and "reasoning_content" in message:
            message["reasoning"] = message.pop("reasoning_content")
        for call in message.get("tool_calls", ()):
            arguments = json.loads(call["function"]["arguments"])
            if "respell" in self.echo:
                call["function"]["arguments"] = json.dumps(dict(reversed(arguments.items())), separators=(",", ":"))
            if "edit arguments" in self.echo:
                call["function"]["arguments"] = json.dumps(arguments | {"command": self.words(), "quiet": False})
            if "rename" in self.echo:
                call["id"] = f"renamed{next(self.numbers) % 100:02}"
        return message

    def answers(self, message):
        text = self.quoted_controls if "controls" in self.echo else self.words
        results = [{"role": "tool", "tool_call_id": c["id"], "content": text()} for c in message.get("tool_calls", ())]
        return results or [user(text())]

    def last(self, role):
        return next((message for message in reversed(self.messages) if message["role"] == role), None)


def parsed(sent):
    content = sent.get("content") or ""
    parts = [Reasoning(sent.get("reasoning_content") or sent.get("reasoning") or "")]
    parts += [Text(content if isinstance(content, str) else "\n".join(part["text"] for part in content))]
    parts += [ToolCall(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in sent.get("tool_calls", ())]
    return Message(sent["role"], tuple(parts), sent.get("tool_call_id"))


def meaning(message):
    calls = [(call.name, call.arguments.endswith("}") and json.loads(call.arguments)) for call in message.calls]
    return message.reasoning.strip(), message.text.strip(), calls


def difference(actual, expected):
    start = max(0, shared_length(actual, expected) - 100)
    return f"\ngateway:  {actual[start : start + 250]!r}\ntemplate: {expected[start : start + 250]!r}"


async def resend(c):
    await c.call(c.messages)


async def omit_the_reply(c):
    await c.call(c.messages)
    c.messages.append(user(c.words("error")))


async def stop_by_length(c):
    await c.exchange(max_tokens=c.rng.randint(1, 60))


async def reply_with_nothing(c):
    await c.exchange(blank=True)


async def nudge_in_the_last_user_message(c):
    c.last("user")["content"] += c.words()


async def make_up_a_turn(c):
    c.messages += [assistant(c.words()), user(c.words())]


async def change_the_calls(c):
    for call in (c.last("assistant") or {}).get("tool_calls", ()):
        edited = json.dumps({"command": c.words()})
        change = c.rng.choice(
            [{"arguments": edited}, {"arguments": "{}"}, {"arguments": edited[:-2]}, {"name": "invalid"}]
        )
        call["function"] |= change


async def print_the_calls_as_text(c):
    if message := c.last("assistant"):
        del c.messages[c.messages.index(message) :]
        c.messages += [assistant(f"{c.words()}\nCalling tools:\n{message.get('tool_calls')!r}"), user(c.words())]


async def drop_old_reasoning(c):
    for message in c.messages:
        message.pop("reasoning_content", None)


async def shorten_an_old_result(c):
    c.rng.choice([message for message in c.messages if message["role"] in ("tool", "user")])["content"] = c.words()


async def compact(c):
    await c.call([*c.messages, user(c.words("summarise"))], tools=c.rng.random() < 0.5)
    starts = [i for i, message in enumerate(c.messages) if message["role"] == "assistant"]
    c.messages[int(c.messages[0]["role"] == "system") :] = [
        user(c.words("summary")),
        *c.messages[max(starts, default=999) :],
    ]


async def run_a_sub_agent(c):
    parent = c.messages
    c.messages = [{"role": "system", "content": c.words()}, user(c.words())]
    await c.exchange()
    await c.exchange()
    c.messages = parent


async def ask_for_a_title(c):
    await c.call([user(c.words("title"))], tools=False)


async def add_an_instruction(c):
    place = c.rng.choice([0, 1, len(c.messages), len(c.messages)])
    c.messages.insert(place, {"role": c.rng.choice(["system", "developer"]), "content": c.words()})


async def change_the_first_message(c):
    c.messages[0]["content"] = c.words("billing")


async def add_a_tool(c):
    c.tools = c.tools and [*c.tools, tool(f"found_{next(c.numbers)}")]


CHANGES = [
    resend,
    omit_the_reply,
    stop_by_length,
    reply_with_nothing,
    nudge_in_the_last_user_message,
    make_up_a_turn,
    change_the_calls,
    print_the_calls_as_text,
    drop_old_reasoning,
    shorten_an_old_result,
    compact,
    run_a_sub_agent,
    ask_for_a_title,
    add_an_instruction,
    change_the_first_message,
    add_a_tool,
]
HARMLESS_ECHOES = ["trim", "parts", "field name", "respell", "rename", "controls"]
