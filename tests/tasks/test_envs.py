import json
import sys
import threading
import time

import pytest

from longrein import Step, Task, tool
from longrein.runtime.http import listen
from tests.support.commands import REPOSITORY, in_background, longrein, read_lines
from tests.support.gateway import assert_trained_is_sampled
from tests.support.scripted_run import runner_on, tasks_of

EXAMPLES = REPOSITORY / "examples/environments"


async def run_env(rig, task, *replies, **rollout):
    rig.replies += replies
    async with runner_on(rig, [task], {"kind": "env"}, **rollout) as runner:
        scored = await runner.run(task, temperature=1.0, group="g")
    return scored and (scored, await rig.read({"id": scored.ref.episode}))


async def test_each_step_rewards_its_turn(rig):
    task = tasks_of(kind="env", env=f"{EXAMPLES}/guess.py:Guess", seeds=1)[0]
    hidden = task.env().hidden
    scored, record = await run_env(rig, task, "Hm.", "0", f"It is {hidden}.")
    assert record["turn_rewards"] == {"0": -0.1, "1": 0, "2": 1}
    assert (scored.reward, scored.metrics["verifier/tries"]) == (0.9, 3)
    assert len(record["sequences"]) == 1 and "Higher." in rig.decode(rig.engine.log[-1].prompt)
    assert_trained_is_sampled(record["sequences"], rig.engine.log)
    scored, _ = await run_env(rig, task, "Hm.", max_turns=1)
    assert (scored.reward, scored.metrics["hit_limit"]) == (-0.1, 1)


class Abacus:
    closed = False

    async def reset(self):
        return [{"role": "system", "content": "Count."}, {"role": "user", "content": "Add 2 and 3."}]

    @tool
    def add(self, a: int, b: int = 0):
        """Adds two numbers."""
        return {"sum": a + b // (b != 13)}

    @tool
    async def submit(self, total: int):
        return Step("Thanks.", float(total == 5), done=True)

    def close(self):
        Abacus.closed = True


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def test_tools_run_and_the_models_mistakes_are_told_to_it(qwen_rig):
    replies = [call("add", a="two"), call("subtract"), call("add", a=2, b=3), call("submit", total=5)]
    scored, _ = await run_env(qwen_rig, Task("t", "", env=Abacus), *replies)
    prompt = qwen_rig.decode(qwen_rig.engine.log[-1].prompt)
    assert scored.reward == 1 and Abacus.closed
    assert all(text in prompt for text in ("Adds two numbers.", "valid integer", "no tool 'subtract'", '{"sum": 5}'))


async def test_an_agent_that_breaks_its_environment_is_scored_and_counted(qwen_rig):
    scored, _ = await run_env(qwen_rig, Task("t", "", env=Abacus), call("add", a=1, b=13))
    assert (scored.reward, scored.metrics["broke_verifier"]) == (0, 1)


async def test_an_environment_that_breaks_whatever_is_said_is_a_fault(rig):
    class Broken:
        def reset(self):
            return "Go."

        def step(self, text):
            return Step(reward=self.misspelt)

    assert await run_env(rig, Task("t", "", env=Broken), "fine") is None


async def test_an_environment_that_hangs_follows_the_same_rule_and_each_has_one_thread(rig, tmp_path):
    class Stuck:
        def reset(self):
            self.thread = threading.get_ident()
            return "Go."

        def step(self, text):
            if text == "hang":
                time.sleep(3)
            return Step(reward=self.thread == threading.get_ident(), done=True)

    assert (await run_env(rig, Task("t", "", env=Stuck), "fine"))[0].reward == 1
    scored, _ = await run_env(rig, Task("t", "", env=Stuck), "hang", timeout=1)
    assert (scored.reward, scored.metrics["broke_verifier"]) == (0, 1)

    class AlwaysStuck(Stuck):
        def step(self, text):
            return super().step("hang")

    assert await run_env(rig, Task("t", "", env=AlwaysStuck), "go", timeout=1) is None


def test_csv_rows_give_an_environment_typed_arguments(tmp_path):
    (tmp_path / "rows.csv").write_text('seed\n3\n"[[1, 2]]"\nthree\n')
    tasks = tasks_of(kind="env", env=f"{EXAMPLES}/guess.py:Guess", source=tmp_path / "rows.csv")
    assert [task.metadata["seed"] for task in tasks] == [3, [[1, 2]], "three"]


async def test_skyrl_gyms_multi_turn_environment_runs_unchanged(rig, tmp_path):
    row = {"prompt": [{"role": "user", "content": "2 + 3?"}], "reward_spec": {"ground_truth": "5"}, "max_turns": 3}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [task] = tasks_of(kind="skyrl-gym", source=tmp_path / "rows.jsonl", env_class="gsm8k_multi_turn")
    scored, record = await run_env(rig, task, "No idea.", "#### 5")
    assert record["turn_rewards"] == {"0": 0, "1": 1} and len(record["sequences"]) == 1
    assert scored.metrics["verifier/steps"] == 2


def assert_a_step_has_a_gradient(config, run_dir, *overrides):
    print(longrein("train", EXAMPLES / config, f"run_dir={run_dir}", "steps=1", *overrides).stdout)
    [line] = read_lines(run_dir / "metrics.jsonl")
    print(line)
    assert line["train/grad_norm"] > 0 and line["train/groups_with_signal"] and not line["train/faults"]


@pytest.mark.slow
def test_an_openenv_server_runs_through_a_training_step(tiny_model, tmp_path):
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    env = {"GRADIO_ANALYTICS_ENABLED": "False"}
    with in_background(
        EXAMPLES / "openenv_server.py", port, program=sys.executable, log=tmp_path / "log", env=env
    ) as server:
        server.wait_for("running on")
        # 32 episodes at once, on a server that takes 8.
        assert_a_step_has_a_gradient(
            "openenv.toml", tmp_path / "run", f"model={tiny_model}", f"tasks.url=http://127.0.0.1:{port}"
        )


@pytest.mark.real(area="tasks")
def test_skyrl_gyms_gsm8k_runs_through_a_training_step(smol, tmp_path):
    assert_a_step_has_a_gradient("skyrl-gym.toml", tmp_path / "run")
