"""Whose failure it is when a text environment raises."""

import json
import re
import sys

import pytest

from longrein import Fault, Step, Task, tool
from longrein.tasks.envs.episode import run_episode


def saying(*replies):
    """A reply is a text, or a tool's name and its arguments."""
    remaining = iter(replies)

    async def answer(request):
        if (reply := next(remaining, None)) is None:
            return None
        message = {"role": "assistant", "content": reply}
        if isinstance(reply, tuple):
            call = {"id": "1", "type": "function", "function": {"name": reply[0], "arguments": json.dumps(reply[1])}}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        return {"choices": [{"message": message}]}

    return answer


def task_of(step, **attributes):
    """Each has a class of its own, so that nothing is known of it from other tests."""
    return Task("t", "", env=type("Game", (), {"reset": lambda self: "Go.", "step": step, "turns": 0, **attributes}))


async def verdict(task, *replies):
    score = await run_episode(task, saying(*replies))
    return score.total, score.metrics.get("broke_verifier", 0)


@pytest.mark.parametrize(
    ("step", "reply"),
    [
        (lambda self, text: Step(reward=int(text) == 42, done=True), "dunno"),
        (lambda self, text: Step(reward=json.loads(text)["move"] == 3, done=True), "dunno"),
        (lambda self, text: Step(reward={"left": 1}[text], done=True), "up"),
        (lambda self, text: Step(reward=-abs(float(text) - 1), done=True), "nan"),
        (lambda self, text: sys.exit(0) if "exit" in text else Step(done=True), "exit()"),
    ],
)
async def test_a_reply_that_the_environment_cannot_take_gets_the_lowest_score(step, reply):
    assert await verdict(task_of(step), reply) == (0, 1)


async def test_breaking_it_early_does_not_escape_the_penalty_at_the_end():
    def step(self, text):
        self.turns += 1
        return Step(reward=-1 if self.turns == 4 else 0.25 * (int(text) == 7), done=self.turns == 4)

    assert await verdict(task_of(step), "7", "dunno") == (-1, 1)


async def test_the_lowest_score_is_at_most_what_the_environment_declares_or_has_given():
    def step(self, text):
        return Step(reward=-5 if int(text) == 13 else 0, done=True)

    assert await verdict(task_of(step, reward_range=(-9, 1)), "dunno") == (-9, 1)
    task = task_of(step)
    assert await verdict(task, "13") == (-5, 0)
    assert await verdict(task, "1") == (0, 0)
    assert await verdict(task, "dunno") == (-5, 1)


async def test_a_reply_that_was_taken_before_shows_that_the_environment_works():
    task = task_of(lambda self, text: Step(reward=re.search("<a>(.*)</a>", text).group(1) == "42", done=True))
    assert await verdict(task, "<a>42</a>") == (1, 0)
    assert await verdict(task, "dunno") == (0, 1)


async def test_a_bug_in_a_later_turn_is_a_fault():
    def step(self, text):
        self.turns += 1
        return Step("More.", reward=1 / (3 - self.turns))

    with pytest.raises(Fault, match=r"ZeroDivisionError.*plain replies too"):
        await verdict(task_of(step), "a", "b", "c")


async def test_a_tool_that_is_down_is_a_fault_although_the_agent_need_not_have_called_it():
    @tool
    def search(self, query: str):
        raise ConnectionError(f"No answer to /search?q={query}")

    with pytest.raises(Fault, match="ConnectionError"):
        await verdict(task_of(lambda self, text: Step(done=True), search=search), ("search", {"query": "saddle"}))


async def test_an_outage_that_has_passed_is_a_fault():
    outages = [ConnectionError()]

    def step(self, text):
        if outages:
            raise outages.pop()
        return Step(reward=1, done=True)

    with pytest.raises(Fault, match="second try"):
        await verdict(task_of(step), "right")


async def test_an_error_on_closing_keeps_the_score():
    task = task_of(lambda self, text: Step(reward=-1, done=True), close=lambda self: 1 / 0)
    assert await verdict(task, "x") == (-1, 0)
