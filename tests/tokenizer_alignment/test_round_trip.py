"""A call that is written as the model's own template writes it comes back equal, whole and streamed.

docs/reference/models.md lists the exceptions. Here, a call may come back as another only if the template itself, asked
to write that other call, gives the very same text. No reader could tell the two apart.
"""

import random
import re

import jsonschema
import pytest

from longrein.types.errors import LongreinError
from tests.support.materials import llama_cpp_templates, trl_templates
from tests.tokenizer_alignment.arguments import KEYS, RandomTool
from tests.tokenizer_alignment.replies import exact, load, read

SAMPLE = ["qwen3_5_think", "glm4moe", "gemma4", "lfm2_2_5", "lfm2_2_5_v4", "MiniMax-M2", "MiniMax-M3", "MiniMax-M1"]
SAMPLE += ["muse_spark"]
ENDS_A_KEY = {"olmo": '=,"', "lfm2": '=,"', "seed": ">", "minimax-m3": ">"}
"""The call styles that write a key with no quotes, and the characters that a key therefore cannot hold."""


def strings_in(value):
    if isinstance(value, str):
        return [value]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for member in members for text in strings_in(member)]


def check_round_trips(name, model, writer, prompt, cases):
    vocabulary = model.vocabulary
    style = model.format.call_style.name
    banned = next((characters for start, characters in ENDS_A_KEY.items() if style.startswith(start)), "")
    keys = [key for key in KEYS if not set(key) & set(banned)]

    def written(arguments):
        """As in a prompt, a control token that a value spells is in ordinary tokens."""
        return writer.write("", "", [("run", vocabulary.escape(arguments))])[0]

    quoted_call = writer.write("", "", [("other", {"first": "1", "second": "2"})])[0]
    markup = [*vocabulary.controls, quoted_call]
    equal = 0
    for case in range(cases):
        rng = random.Random(f"{name} {case}")
        schema, arguments = RandomTool(rng, keys, markup).make()
        validator = jsonschema.Draft202012Validator(schema)
        validator.validate(arguments)
        body = written(arguments)
        ids = vocabulary.encode(body).tolist()
        tools = [{"type": "function", "function": {"name": "run", "parameters": schema}}]
        whole = read(model, prompt, ids, len(ids), tools=tools)
        assert exact(whole) == exact(read(model, prompt, ids, rng.choice([1, 1, 3]), tools=tools)), body
        reasoning, text, calls, malformed = whole
        assert (reasoning, text.strip(), [call[0] for call in calls], malformed) == ("", "", ["run"], 0), body
        if exact(parsed := calls[0][1]) == exact(arguments):
            equal += 1
            continue
        assert written(parsed) == body, f"{arguments} came back as {parsed}"
        quotes_a_call = any(quoted_call in text or re.search("['\"], \\w+=", text) for text in strings_in(arguments))
        assert validator.is_valid(parsed) or quotes_a_call, f"the schema tells {arguments} from {parsed}: {schema}"
    return equal


@pytest.mark.parametrize("name", SAMPLE)
def test_random_arguments_come_back_equal(name, tmp_path):
    assert check_round_trips(name, *load(name, tmp_path), cases=30) >= 20


@pytest.mark.real(area="templates")
def test_random_arguments_come_back_equal_from_every_template_that_has_calls(tmp_path, subtests):
    counts = {}
    for name in [*trl_templates(), *llama_cpp_templates()]:
        try:
            model, writer, prompt = load(name, tmp_path / name)
        except LongreinError:
            continue
        if model.format.call_style:
            with subtests.test(name):
                counts[name] = check_round_trips(name, model, writer, prompt, cases=40)
                assert counts[name] >= 25
    print(f"{sum(counts.values())} of {40 * len(counts)} calls are equal. The rest have a twin.")
    assert len(counts) >= 130
