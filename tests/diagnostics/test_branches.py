import pytest

from longrein.cli.reports import audit_text
from longrein.diagnostics.audit import audit
from tests.support.gateway import gateway_rig, user
from tests.support.materials import Family
from tests.support.writer import TOOLS

REPLY = (
    '<think>\nmy thought\n</think>\n\n<tool_call>\n{"name": "run", "arguments": {"command": "cd x; ls"}}\n</tool_call>'
)


def edited(reply):
    [call] = reply["tool_calls"]
    return reply | {"tool_calls": [call | {"function": {"name": "run", "arguments": '{"command": "ls"}'}}]}


@pytest.mark.parametrize(
    ("second", "cause", "was", "now"),
    [
        (lambda q, a, r: [q, a, r], None, "", ""),
        (lambda q, a, r: [q], "sent again", "<think>", ""),
        (lambda q, a, r: [q, a, r, user("so")], "the template", "<think>\nmy thought", "<tool_call>"),
        (lambda q, a, r: [q, a | {"reasoning_content": None}, r], "dropped reasoning", "<think>", "<tool_call>"),
        (lambda q, a, r: [q, edited(a), r], "edited a tool call", "cd x; ls", 'ls"'),
        (lambda q, a, r: [q, user("error")], "left a reply out", "assistant", "user\nerror"),
        (lambda q, a, r: [user("go away"), a, r], "an earlier user message", "go<|im_end|>", "go away"),
        (lambda q, a, r: [user("name this")], "a new conversation", "go", "name this"),
    ],
)
async def test_the_audit_gives_each_branch_its_cause_and_first_differing_text(tmp_path, second, cause, was, now):
    async with gateway_rig(Family.named("qwen3").write(tmp_path / "model"), tmp_path / "run") as rig:
        episode = await rig.open()
        rig.replies.append(REPLY)
        reply = (await rig.chat(episode, [user("go")], tools=TOOLS))[1]["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "done"}
        await rig.chat(episode, second(user("go"), reply, result), tools=TOOLS)
    report = audit(rig.run.policy(), 1)
    assert [problem for problem in report.problems if "promise" in problem] == []
    assert len(report.branches) == (cause is not None)
    for branch in report.branches:
        assert cause in branch.cause and branch.was.startswith(was) and branch.now.startswith(now)
        assert repr(branch.was) in audit_text(report)
