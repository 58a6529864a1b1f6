"""Thirteen real harnesses, unmodified, in Docker with no network, in an image that has neither Python nor Node."""

import asyncio
import dataclasses
import json
import re

import pytest

from longrein.diagnostics.check_harness import run_scripted_episode
from longrein.diagnostics.harness_report import harness_report
from longrein.models.files import ModelFiles
from longrein.orchestrator.partial_configs import load_harness
from longrein.testing import scripted_model
from longrein.testing.scripted_model import ScriptedCall, ScriptedModel, shell
from longrein.tokenizer_alignment.chat_model import ChatModel
from tests.support.commands import REPOSITORY, assert_page_has
from tests.support.gateway import assert_trained_is_sampled
from tests.support.hooked_engine import HookedEngine
from tests.support.materials import Family
from tests.support.real import IMAGE

pytestmark = pytest.mark.real(area="harnesses")
MARKER = "<!-- The table is generated: pytest -m real tests/harnesses --write-docs -->\n"
LIBRARIES = ("openai-agents", "langgraph", "smolagents")
APPEND = ("mini-swe-agent", "codex", "claude-code", "opencode", "qwen-code", "pi", "openai-agents")
DROP = ("gemini-cli", "openhands", "terminus-2", "langgraph", "smolagents")
PROTOCOLS = {"chat": "chat", "responses": "Responses", "messages": "Messages", "generateContent": "Gemini"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Qwen3's own template and vocabulary."""
    files = ModelFiles(Family.named("qwen3").write(tmp_path_factory.mktemp("qwen"), "qwen"))
    return files, ChatModel.load(files)


@pytest.fixture
def check(qwen, docker_daemon, tmp_path_factory):
    files, model = qwen

    async def run(name, *overrides, script=None, prepare=lambda engine: None, **engine_settings):
        source = str(REPOSITORY / f"examples/harnesses/{name}.toml") if name in LIBRARIES else name
        config = load_harness(source, ["sandbox.kind=docker", f"sandbox.image={IMAGE}", *overrides])
        script = script or ScriptedModel(model, scripted_model.script_for(name))
        prepare(engine := HookedEngine(script, model.vocabulary.decode, **{"context_length": 131072} | engine_settings))
        seen = await run_scripted_episode(config, files, model, engine, tmp_path_factory.mktemp("run"))
        report = harness_report(model, seen.episode, seen.tree, seen.routes, config.history, scripted_model.PROMPT)
        assert report.passed and report.turns > 1, (report.problems, report.logs)  # Promise 2 is among those.
        assert all(exchange.finished for exchange in engine.log) and all(turn.delivered for turn in seen.tree.turns)
        assert [seen.tree.prompt(turn).tolist() for turn in sorted(seen.tree.turns, key=lambda t: t.started)] == [
            exchange.prompt for exchange in engine.log
        ]
        assert_trained_is_sampled(list(map(dataclasses.asdict, seen.tree.sequences())), engine.log)
        assert scripted_model.PROMPT in model.vocabulary.decode(engine.log[0].prompt)
        return config.harness, report, seen.tree

    return run


async def test_each_harness_keeps_promises_1_and_2_and_the_docs_say_how_it_branches(check, subtests, request):
    lines = [
        "| harness | version | protocol | turns | sequences | with `sampled` | branches because |",
        "|---" * 7 + "|",
    ]
    for name in (*APPEND, *DROP, "aider"):
        with subtests.test(name):
            harness, sent, _ = await check(name)
            _, sampled, _ = await check(name, "history=sampled")
            assert (sent.sequences == 1) == (name in APPEND), sent.branches
            assert (sampled.sequences == 1) == (name != "aider"), sampled.branches
            harness_logs = sent.logs.keys() - {"stdout", "stderr", "verifier", "verifier steps"}
            assert name in LIBRARIES or harness_logs, "its own log is not kept"
            version = harness.install[0].partition("==")[2] if name in LIBRARIES else harness.version
            [protocol] = {label for word, label in PROTOCOLS.items() for route in sent.routes if word in route}
            causes = "; ".join(dict.fromkeys(branch.cause.removeprefix("the harness ") for branch in sent.branches))
            cells = (name, version, protocol, sent.turns, sent.sequences, sampled.sequences, causes and f"it {causes}")
            lines.append(f"| {' | '.join(map(str, cells))} |")
    assert len(lines) == 2 + 13
    assert_page_has(REPOSITORY / "docs/how-to/harnesses.md", MARKER, lines, request)


async def test_an_argument_that_claude_code_edits_branches_unless_history_is_sampled(check, qwen):
    script = ScriptedModel(qwen[1], [shell(f"cd /workspace && echo hello > {scripted_model.FILE}"), "Done."])
    _, sent, _ = await check("claude-code", script=script)
    assert [branch.cause for branch in sent.branches] == ["the harness edited a tool call"]
    assert (await check("claude-code", "history=sampled", script=script))[1].sequences == 1


CHILD = "Helper, note the animal."
SPAWN = {
    "claude-code": [
        ScriptedCall(
            "^(Agent|Task)$", {"prompt": CHILD, "subagent_type": "general-purpose", "run_in_background": False}
        )
    ],
    "opencode": [ScriptedCall("^task$", {"prompt": CHILD, "subagent_type": "general"})],
    "codex": [ScriptedCall("spawn_agent$", {"message": CHILD, "task_name": "helper"})],
}
SUMMARY = "A summary of the long work."


class LongEpisodeScript:
    """A model that starts a sub-agent, fills the context until the harness compacts, and only then does the task."""

    def __init__(self, model, name):
        self.model = model
        self.actor = ScriptedModel(model, [])
        self.spawn = list(SPAWN[name])
        self.fillers = 0
        self.summaries = 0
        self.helped = False

    def __call__(self, exchange):
        prompt = self.model.vocabulary.decode(exchange.prompt)
        last = prompt.rpartition("<|im_start|>user")[2]
        if (
            "<tool_response>" not in last
            and re.search("(?i)(create|write|provide|output).{0,60}summary", last)
            and self.fillers
            and "Filler" in prompt
        ):
            self.summaries += 1
            line = f"<analysis>All is well.</analysis>\n<summary>{SUMMARY}</summary>"
        elif SUMMARY in prompt:
            line = (
                "Done."
                if "Finishing." in prompt
                else shell(f"grep -q horse animal && echo hello > {scripted_model.FILE}")
            )
            return self.actor.say(prompt, line, "Finishing.")
        elif CHILD in prompt and scripted_model.PROMPT not in prompt:
            self.helped = True
            return self.actor.say(
                prompt, "Noted." if "Helping." in prompt else shell("echo horse > animal"), "Helping."
            )
        elif self.spawn:
            line = self.spawn.pop(0)
        else:
            self.fillers += 1
            wait = "until test -f animal; do sleep 0.2; done"
            return self.actor.say(prompt, shell(f"{wait}; seq {self.fillers}000 {self.fillers}999"), "Filler.")
        return self.actor.say(prompt, line, "Going on.")


@pytest.mark.parametrize("name", SPAWN)
async def test_a_compaction_and_a_sub_agent_are_trained_branches(check, qwen, name):
    script = LongEpisodeScript(qwen[1], name)
    _, report, tree = await check(name, script=script, context_length=65536)
    print(json.dumps([script.fillers, script.summaries, report.sequences, [b.cause for b in report.branches]]))
    assert script.helped and script.summaries and report.sequences >= 3 and all(turn.trainable for turn in tree.turns)


async def test_a_weight_update_and_a_two_minute_stall_in_mid_reply_are_survived(check):
    def stall_and_update(engine):
        async def before_token(exchange):
            if engine.log[1:2] == [exchange] and len(exchange.output) == 14:
                await asyncio.sleep(120)
                engine.version += 1

        engine.before_token = before_token

    for _, report, tree in await asyncio.gather(*(check(name, prepare=stall_and_update) for name in SPAWN)):
        assert (report.turns, report.sequences) == (3, 1)
        assert [sorted(set(turn.versions.tolist())) for turn in tree.turns] == [[0], [0, 1], [1]]
