"""Promises 1 and 2 over real chat templates and vocabularies.

`--write-docs` makes docs/reference/models.md from the results.
"""

import random
from collections import defaultdict

import pytest

from longrein.diagnostics.prompt_check import wrong_prompts
from longrein.models.files import ModelFiles
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.incremental import window_is_exact
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import LongreinError
from tests.support.commands import REPOSITORY, assert_page_has
from tests.support.gateway import gateway_rig
from tests.support.materials import MORE_TEMPLATES, Family, by_tier, trl_templates
from tests.support.writer import Writer
from tests.tokenizer_alignment.conversations import CHANGES, HARMLESS_ECHOES, Conversation

SAMPLE = ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "gptoss", "gemma4", "llama3_1", "deepseekv3_v5"]
SAMPLE += ["mistral_medium_3_5", "gemma3", "smollm2"]
VOCABULARIES = [("qwen3", "qwen"), ("qwen3_coder", "qwen"), ("llama3_1", "llama3"), ("mistral_medium_3_5", "tekken")]
VOCABULARIES += [("mistral_v2", "sentencepiece"), ("mistral_medium_3_5", "sentencepiece")]
MARKER = "<!-- The rest is generated: pytest -m real tests/tokenizer_alignment --write-docs -->\n"


async def check_template(name, folder, *, vocabulary=None, seeds=3):
    """Checks one template, and gives its row of the table."""
    family = Family.named(name)
    model_folder = family.write(folder / "model", vocabulary)
    kept = {}
    async with gateway_rig(model_folder, folder / "sent") as rig:
        model = rig.policy.model
        writer = Writer(family, model_folder, model.traits)
        for seed in range(seeds):
            rng = random.Random(f"{name} {seed}")
            echo = rng.sample(HARMLESS_ECHOES, 3) + ["drop reasoning"] * (seed % 3 == 2)
            variables = rng.choice([{}, {}, {"enable_thinking": False}, {"enable_thinking": True}])
            await Conversation(rig, writer, rng.random(), echo=echo, variables=variables).converse(16, CHANGES)
        for kind, settings in {"tools": {"users": False}, "users": {"tools": False}, "both": {}}.items():
            conversation = Conversation(
                rig, writer, 0, echo=HARMLESS_ECHOES[:3] + HARMLESS_ECHOES[3:5] * (kind == "both"), **settings
            )
            kept[kind] = await conversation.converse(10) == 1
            assert kept[kind] or not conversation.keeps_prefix, f"appending {kind} gave several sequences"
        with Trajectories.in_folder(rig.run.trajectories) as stored:
            alarms = [text for e in stored.episodes() for _, text in wrong_prompts(model, e, stored.tree(e.id))]
        assert not alarms, f"the audit finds fault with a prompt that is right: {alarms[0]}"
    async with gateway_rig(model_folder, folder / "sampled", history="sampled") as rig:
        echo = ["trim", "drop reasoning", "edit arguments", "controls"]
        assert await Conversation(rig, writer, 1, echo=echo).converse(12) == 1
        await Conversation(rig, writer, 2, echo=echo).converse(16, CHANGES)
    return row(model, kept)


def row(model, kept):
    traits = model.traits
    reasoning = model.format.reasoning
    style = model.format.call_style
    notes = {
        "arguments as a string": traits.arguments == "string",
        "does not show `tools`": style and not traits.shows_tools,
        "no system role": ("system", "first") not in traits.instructions,
        "late system as user": ("system", "late") not in traits.instructions,
        "moves late system to the top": traits.moves_instructions,
        "joins user messages": traits.alternates,
        "text beside a call joins its reasoning": traits.refuses_crowded_calls,
        "always rendered whole": not window_is_exact(model, "{}"),
    } | {f"loses {part}": True for part in sorted(traits.loses)}
    calls = style.name if style else "unreadable" if traits.arguments else "none"
    one = ["yes" if kept[kind] else "no" for kind in ("tools", "users")]
    return (
        reasoning.name if reasoning else "none",
        calls,
        one[0] if style else "",
        one[1],
        "; ".join(n for n in notes if notes[n]),
    )


@pytest.mark.parametrize("name", by_tier(SAMPLE, default=["qwen3", "gptoss", "glm4moe"]))
async def test_a_template_keeps_promises_1_and_2(name, tmp_path):
    await check_template(name, tmp_path)


async def test_sampled_history_stays_whole_where_a_template_does_not_end_a_turn_with_calls(tmp_path):
    family = Family.named("deepseek_r1_distill")
    async with gateway_rig(family.write(tmp_path / "model"), tmp_path / "run", history="sampled") as rig:
        assert not rig.policy.model.ends_calls
        writer = Writer(family, tmp_path / "model", rig.policy.model.traits)
        assert await Conversation(rig, writer, 1, users=False).converse(4) == 1
        assert rig.decode(rig.engine.log[-1].prompt).count(family.stops[0]) == 3


@pytest.mark.real(area="templates")
@pytest.mark.parametrize(("name", "vocabulary"), VOCABULARIES)
async def test_a_real_vocabulary_keeps_promises_1_and_2(name, vocabulary, tmp_path):
    await check_template(name, tmp_path, vocabulary=vocabulary, seeds=6)


@pytest.mark.real(area="templates")
async def test_every_template_keeps_promises_1_and_2_and_the_docs_say_how(tmp_path, subtests, request):
    rows = defaultdict(list)
    refused = []
    for name in [*trl_templates(), *MORE_TEMPLATES]:
        with subtests.test(name):
            try:
                ChatModel.load(ModelFiles(Family.named(name).write(tmp_path / name / "model")))
            except LongreinError:
                refused.append(name)
                continue
            rows[await check_template(name, tmp_path / name, seeds=4)].append(name)
    assert refused == ["idefics2", "idefics3", "llava_next", "smolvlm"]  # They take only lists of parts.
    lines = [
        f"{sum(map(len, rows.values()))} templates pass.",
        f"These take no plain text, and are refused at start-up: {', '.join(refused)}.",
        "",
    ]
    lines += ["| templates | reasoning | calls | tool loop | user turns | notes |", "|---|---|---|---|---|---|"]
    lines += [f"| {', '.join(names)} | {' | '.join(cells)} |" for cells, names in rows.items()]
    assert_page_has(REPOSITORY / "docs/reference/models.md", MARKER, lines, request)
