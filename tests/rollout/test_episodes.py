"""Promises 3 and 5, with real sandboxes and a real gateway."""

import asyncio
import json
import math
import random
import shlex
import threading
import time
from contextlib import AsyncExitStack

import pytest

from longrein.gateway.prompting import build_prompt, too_long
from longrein.harnesses.command import CommandHarness
from longrein.orchestrator.gateway_server import sandbox_socket
from longrein.rollout.agents import SandboxedAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.failures import FaultLog
from longrein.rollout.runner import EpisodeRunner
from longrein.rollout.scheduler import RolloutScheduler
from longrein.rollout.task_order import SamplerState, TaskOrder
from longrein.rollout.worker import LocalEpisodeWorker
from longrein.sandboxes.factory import SandboxFactory
from longrein.sandboxes.providers.bubblewrap import BubblewrapConfig
from longrein.tasks.samplers import Shuffle
from longrein.tasks.task import Score, Task
from longrein.tasks.verifiers import CommandVerifier, FunctionVerifier
from longrein.tasks.work import WorkRules
from longrein.trajectories.reader import Trajectories
from longrein.types.errors import Fault, LongreinError
from tests.support.commands import REPOSITORY
from tests.support.gateway import until

AGENT = REPOSITORY / "examples/chores/agent.py"
RUN_AGENT = ["{python}", "{files}/agent.py", "{prompt}"]
MAKE_FILE = Task("make", "Make it.", CommandVerifier("test -f made", {}, 30))


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture
async def runner_for(rig):
    async with AsyncExitStack() as stack:
        sandboxes = await SandboxFactory.create(BubblewrapConfig())
        sockets = await stack.enter_async_context(sandbox_socket(rig.gateway))
        client = rig.admin

        def make(command=RUN_AGENT, **settings):
            harness = CommandHarness(command=command, files=[AGENT])
            harness.read_files(())
            agent = SandboxedAgent(harness, sandboxes, sockets, 4096)
            config = RolloutConfig(**settings)
            return EpisodeRunner(config, harness, LocalEpisodeWorker(config, agent, client))

        yield make


def run_episode(runner, task=MAKE_FILE):
    return runner.run(task, temperature=1.0, group="g")


def outcomes(rig):
    with Trajectories.in_folder(rig.run.trajectories) as stored:
        return [episode.outcome for episode in stored.episodes()]


def after_the_agent(script):
    return ["sh", "-c", f'"$@"; {script}', "sh", *RUN_AGENT]


@pytest.mark.parametrize(("command", "reward"), [("touch made", 1), ("touch other", 0)])
async def test_the_verifier_scores_what_the_agent_did(rig, runner_for, command, reward):
    rig.replies += [f"```bash\n{command}\n```", "```bash\nexit\n```"]
    scored = await run_episode(runner_for())
    assert (scored.reward, scored.metrics["turns"]) == (reward, 2)


async def test_the_harness_gets_a_url_a_key_and_nothing_else_of_ours(rig, runner_for):
    report = "import json, os, sys, importlib.util as u; print(json.dumps([sorted(os.environ), bool(u.find_spec('longrein')), open(sys.argv[1]).read()]))"  # noqa: E501
    await run_episode(runner_for(after_the_agent(f'$1 -c "{report}" $2')))
    names, can_import, source = json.loads(outcomes(rig)[0].logs["stdout"].splitlines()[-1])
    urls = {"OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"}
    keys = {"OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"}
    assert set(names) - {"HOME", "LANG", "PATH", "PWD", "USER", "SHLVL", "_"} == urls | keys
    assert not can_import and source == AGENT.read_text()


async def test_a_prompt_stays_text(rig, runner_for):
    prompt = "$(touch made) `touch made` {api_key} \"'; touch made"
    assert (await run_episode(runner_for(), Task("t", prompt, MAKE_FILE.verifier))).reward == 0
    assert prompt in rig.decode(rig.engine.log[0].prompt)


async def test_the_verifiers_files_come_after_the_harness_and_its_key_have_gone(rig, runner_for):
    call = '. ./keys; python /tmp/harness/agent.py again 2>&1 | grep -q "HTTP Error 401"'
    command = f"! grep -q secret seen && test -f secret && {call}"
    task = Task("t", "Go.", CommandVerifier(command, {"secret": ""}, 30, rules=WorkRules(in_place=True)))
    harness = after_the_agent("ls > seen; export -p | grep OPENAI > keys")
    assert (await run_episode(runner_for(harness), task)).reward == 1


async def test_an_engine_that_fails_is_never_a_reward(rig, runner_for):
    rig.replies += ["```bash\ntouch made\n```", [], "```bash\ntouch made\n```", "done"]  # [] breaks the engine.
    assert (await run_episode(runner_for())).reward == 1
    failed, retried = outcomes(rig)
    assert failed.reward is None and "engine" in failed.fault and retried.reward == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda _: 1 / 0,
        slow(lambda _: float("nan")),
        slow(lambda _: None),
        slow(lambda _: Score(1, log=None)),
        slow(lambda _: Score(turn_rewards=[1])),
    ],
)
async def test_a_verifier_that_fails_is_never_a_reward(rig, runner_for, function):
    assert await run_episode(runner_for(retries=1), Task("t", "Go.", FunctionVerifier("judge", function, 30))) is None
    assert [(outcome.reward, "judge" in outcome.fault) for outcome in outcomes(rig)] == [(None, True)] * 2


@pytest.mark.slow
async def test_a_harness_that_cannot_start_stops_the_run_with_its_cause(runner_for):
    with pytest.raises(LongreinError, match="Cannot run no-such-agent"):
        await run_episode(runner_for(["no-such-agent"], retries=99))


@pytest.mark.slow
async def test_an_agent_that_runs_out_of_time_is_scored(runner_for):
    scored = await run_episode(runner_for(after_the_agent("sleep 600"), timeout=4))
    assert (scored.reward, scored.metrics["hit_limit"]) == (0, 1)


@pytest.mark.slow
async def test_tests_that_hang_on_the_agents_work_are_scored(runner_for):
    task = Task("t", "Go.", CommandVerifier("test -f made && sleep 600", {}, 2))
    scored = await run_episode(runner_for(after_the_agent("touch made")), task)
    assert (scored.reward, scored.metrics["broke_verifier"]) == (0, 1)


@pytest.mark.slow
async def test_the_agents_clock_stops_while_it_waits_for_the_model(rig, runner_for):
    rig.engine.before_token = lambda exchange: asyncio.sleep(6 * (rig.engine.log == [exchange] and not exchange.output))
    rig.replies.append("```bash\ntouch made\n```")
    scored = await run_episode(runner_for(timeout=4))
    assert (scored.reward, scored.metrics["hit_limit"]) == (1, 0)


def one_more_call(script, stream=False):
    """After the agent's own turn, the harness runs a script in which `ask()` calls the model."""
    asking = f"""
import json, os, threading, time, urllib.request as u
body = json.dumps({{"messages": [{{"role": "user", "content": "More."}}], "stream": {stream}}}).encode()
headers = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
ask = lambda: u.urlopen(u.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)).read()
"""
    return after_the_agent(f"$1 -c {shlex.quote(asking + script)}")


@pytest.mark.parametrize(
    ("stream", "pace", "code", "scored"),
    [(False, 600, 1, False), slow(True, 600, 1, False), slow(False, 600, 0, False), slow(True, 0.1, 1, True)],
)
async def test_a_harness_that_gives_up_on_a_silent_engine_is_not_scored(
    rig, runner_for, monkeypatch, stream, pace, code, scored
):
    monkeypatch.setattr("longrein.rollout.outcomes._SILENCE_SECONDS", 1.5)
    rig.engine.before_token = lambda exchange: asyncio.sleep(pace * (len(rig.engine.log) > 1))
    rig.replies += ["Done.", "On and on. " * 100]
    impatient = f"threading.Timer(3, os._exit, [{code}]).start(); ask()"
    result = await run_episode(runner_for(one_more_call(impatient, stream), retries=0))
    assert len(rig.engine.log) == 2 and (result is not None) == scored
    assert scored or "of waiting for the model" in outcomes(rig)[0].fault


@pytest.mark.parametrize(("code", "scored"), [(0, True), (1, False)])
@pytest.mark.slow
async def test_a_harness_that_ends_well_may_leave_a_call_that_a_later_one_overtook(
    rig, runner_for, monkeypatch, code, scored
):
    monkeypatch.setattr("longrein.rollout.outcomes._SILENCE_SECONDS", 0.5)
    rig.engine.before_token = lambda exchange: asyncio.sleep(600 * any(exchange is it for it in rig.engine.log[1:2]))
    rig.replies += ["Done.", "A title.", "Done again."]
    leaving = f"threading.Thread(target=ask).start(); time.sleep(1); ask(); time.sleep(1); os._exit({code})"
    result = await run_episode(runner_for(one_more_call(leaving), retries=0))
    assert len(rig.engine.log) == 3 and (result is not None) == scored


@pytest.mark.slow
async def test_a_refusal_that_is_slow_to_come_is_an_answer(rig, runner_for, monkeypatch):
    async def slowly_too_long(*arguments):
        if not rig.engine.log:
            return await build_prompt(*arguments)
        await asyncio.sleep(1)
        raise too_long(rig.policy.context_length, rig.policy.context_length)

    monkeypatch.setattr("longrein.rollout.outcomes._SILENCE_SECONDS", 0.5)
    monkeypatch.setattr("longrein.gateway.token_policy.build_prompt", slowly_too_long)
    rig.replies.append("Done.")
    scored = await run_episode(runner_for(one_more_call("ask()"), retries=0))
    assert (scored.reward, scored.metrics["hit_limit"]) == (0, 1)


async def test_a_group_trains_with_two_survivors_and_is_replaced_with_fewer(runner_for):
    verdicts = [1, None, None, 1, None, 0]

    def judge(attempt):
        if (verdict := verdicts.pop(0)) is None:
            raise Fault("The judge is down.")
        return verdict

    task = Task("t", "Go.", FunctionVerifier("judge", judge, 30))
    runner = runner_for(group_size=3, groups_per_step=1, concurrency=1, prepare_ahead=1, retries=0, max_staleness=0)
    stream = RolloutScheduler(runner, TaskOrder([task], Shuffle(), 0, SamplerState()), step=0, last_step=1)
    producing = asyncio.create_task(stream.produce())
    [group] = await stream.next_batch()
    producing.cancel()
    assert [episode.reward for episode in group] == [1, 0] and not verdicts


async def test_a_bug_in_the_gateway_is_never_a_reward(rig, runner_for, monkeypatch):
    rig.replies += ["```bash\ntouch made\n```", [10**6]]
    assert await run_episode(runner_for(retries=0)) is None
    monkeypatch.setattr("longrein.gateway.completion.sampling_for", lambda *_: 1 / 0)
    assert await run_episode(runner_for(retries=0)) is None
    assert ["token id" in outcomes(rig)[0].fault, "ZeroDivisionError" in outcomes(rig)[1].fault] == [True, True]


async def test_the_turn_limit_is_the_agents_own(rig, runner_for):
    rig.replies += ["```bash\ntrue\n```"] * 2
    scored = await run_episode(runner_for(max_turns=1))
    assert (scored.reward, scored.metrics["hit_limit"]) == (0, 1)


async def test_rewards_on_turns_and_tokens_add_up_and_are_stored(rig, runner_for):
    async def by_token(attempt):
        tokens = (await attempt.turn(attempt.turns[0])).tokens
        return Score(1, turn_rewards={0: 0.5}, token_rewards={0: [0.25 * (token == "!") for token in tokens]})

    rig.replies += ["Yes!", "Yes!"]
    assert (await run_episode(runner_for(), Task("t", "Go.", FunctionVerifier("judge", by_token, 30)))).reward == 1.75
    assert outcomes(rig)[0].turn_rewards == {0: 0.5} and outcomes(rig)[0].token_rewards[0][-2:] == [0.25, 0]
    short = FunctionVerifier("judge", lambda _: Score(token_rewards={0: [1]}), 30)
    assert await run_episode(runner_for(retries=0), Task("t", "Go.", short)) is None


async def test_grading_and_preparing_hold_no_slot(runner_for):
    set_up = []
    second_ran = asyncio.Event()

    async def note(sandbox):
        set_up.append(runner.slots.locked())
        await asyncio.sleep(0)

    async def wait_for_the_other(attempt):
        await second_ran.wait() if attempt.task.id == "first" else second_ran.set()
        return 1

    runner = runner_for(concurrency=2)
    verifier = FunctionVerifier("judge", wait_for_the_other, 60)
    async with runner.slots, runner.slots:
        episodes = [
            asyncio.create_task(run_episode(runner, Task(name, "Go.", verifier, setup=note)))
            for name in ("first", "second")
        ]
        await until(lambda: len(set_up) == 2)
    async with runner.slots:  # One slot is left for both, and the first is graded only once the second has run.
        assert [scored.reward for scored in await asyncio.gather(*episodes)] == [1, 1]
    assert set_up[:2] == [True, True]  # The other two are of the clean sandboxes in which they are graded.


@pytest.mark.slow
async def test_verifiers_that_never_return_take_no_thread_from_the_gateway(runner_for):
    never = threading.Event()
    stuck = Task("t", "Go.", FunctionVerifier("judge", lambda _: never.wait(), 0.2))
    runner = runner_for(retries=0)
    assert await asyncio.gather(*(run_episode(runner, stuck) for _ in range(8))) == [None] * 8
    assert await run_episode(runner) is not None
    never.set()


def test_quick_faults_do_not_stop_a_run_while_an_earlier_agent_is_still_at_work():
    faults = FaultLog()
    began = time.monotonic()
    for _ in range(40):
        faults.note_fault("t", "broken", began)
    with pytest.raises(LongreinError, match="41 episodes in a row"):
        faults.note_fault("t", "broken", math.inf)


def test_a_few_tasks_that_cannot_be_set_up_do_not_stop_a_run():
    faults = FaultLog()
    for task in range(24):
        for _ in range(3):
            faults.note_fault(f"large-{task}", "It needs 30 GiB.", math.inf, "sandbox")
    faults.note_fault("another", "It needs 30 GiB.", time.monotonic(), "sandbox")
    with pytest.raises(LongreinError, match="It needs 30 GiB"):
        faults.note_fault("another", "It needs 30 GiB.", math.inf, "sandbox")


@pytest.mark.slow
async def test_a_run_in_which_most_episodes_fail_stops_with_the_first_cause(runner_for, monkeypatch):
    monkeypatch.setattr("longrein.rollout.failures.MAX_EXCESS_LOSSES", 4)
    monkeypatch.setattr("longrein.rollout.failures.PATIENCE_SECONDS", 0)
    runner = runner_for(retries=0)
    with pytest.raises(LongreinError, match=r"most episodes have failed.*ZeroDivisionError"):
        for _ in range(3):
            await run_episode(runner, Task("t", "Go.", FunctionVerifier("judge", lambda _: 1 / 0, 5)))
            await run_episode(runner, Task("t", "Go.", FunctionVerifier("judge", lambda _: {}[0], 5)))
            assert await run_episode(runner) is not None


def test_neither_a_share_of_broken_tasks_nor_an_outage_that_has_passed_stops_a_run(monkeypatch):
    faults = FaultLog()
    rng = random.Random(0)
    for _ in range(5000):
        faults.note_lost_episode("The daemon is away.", 0)
    monkeypatch.setattr("longrein.rollout.failures.PATIENCE_SECONDS", 0)

    def groups(count, broken_share):
        for broken in (rng.random() < broken_share for _ in range(count)):
            for _ in range(8):
                faults.note_lost_episode("Its image is gone.", 64) if broken else faults.note_success()

    groups(20_000, 0.3)
    with pytest.raises(LongreinError, match="Its image is gone"):
        groups(200, 0.7)


async def test_a_key_that_the_harness_prints_is_not_stored(rig, runner_for):
    await run_episode(runner_for(after_the_agent("env")))
    await run_episode(runner_for(["sh", "-c", "echo $OPENAI_API_KEY"], retries=0))
    scored, failed = outcomes(rig)
    assert "OPENAI_API_KEY=<not stored>" in scored.logs["stdout"] and "Its last line: <not stored>" in failed.fault
