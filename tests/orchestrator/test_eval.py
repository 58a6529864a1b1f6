import asyncio
import json
from pathlib import Path

import pytest

from tests.support.commands import REPOSITORY, in_background, longrein_here
from tests.support.gateway import gateway_rig, until
from tests.support.scored_run import CHECK, write_config, write_rows


@pytest.mark.slow
async def test_a_hosted_model_is_evaluated_and_a_stopped_evaluation_goes_on(chatml, tmp_path):
    rows = [{"id": i, "prompt": f"Make f{i}.", "verifier": "test -f made" if i else "false"} for i in range(3)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "eval.toml").write_text(f"""
run_dir = "{tmp_path}/run"
model = "openai/hosted"
tasks.source = "tasks.jsonl"
eval = {{ samples = 2, temperature = 0.5 }}
harness.command = ["{{python}}", "{{files}}/agent.py", "{{prompt}}"]
harness.files = ["{REPOSITORY}/tests/support/agent.py"]
sandbox.kind = "bubblewrap"
engine.kind = "litellm"
""")
    async with gateway_rig(chatml, tmp_path / "hosted", any_key=True) as hosted:
        hosted.replies += ["```bash\ntouch made\n```", "Done."] * 7
        hosted.engine.before_token = lambda _: asyncio.Future() if len(hosted.engine.log) == 9 else asyncio.sleep(0)
        env = {"OPENAI_BASE_URL": f"{hosted.url}/v1", "OPENAI_API_KEY": "any"}
        command = ["eval", tmp_path / "eval.toml"]
        with in_background(*command, "rollout.concurrency=1", log=tmp_path / "log", env=env) as stopped:
            await until(lambda: len(hosted.engine.log) == 9 or stopped.process.poll() is not None, 120)
            await asyncio.sleep(2)  # The fourth is graded while the fifth runs.
            assert await asyncio.to_thread(stopped.press_ctrl_c) == 130, stopped.log.read_text()
        hosted.replies[:] = ["```bash\ntouch made\n```", "Done."] * 2
        with in_background(*command, "rollout.concurrency=1", log=tmp_path / "log", env=env) as resumed:
            assert await asyncio.to_thread(resumed.process.wait) == 0, resumed.log.read_text()
    printed = resumed.log.read_text()
    assert "has 4 scored episodes" in printed and "reward 0.667 over 6 episodes" in printed and "pass@2" in printed
    assert len(hosted.engine.log) == 13 and {exchange.params["temperature"] for exchange in hosted.engine.log} == {0.5}


def test_scores_are_reused_only_while_the_verifier_is_the_same(parts, tiny_model, tmp_path, monkeypatch):
    def evaluate(code):
        done = longrein_here("eval", config, "--json", code=code)
        result = json.loads(done.stdout)
        assert "step 0" not in done.stderr
        return (Path(result["run_dir"]).name, result["eval/reward"], result["eval/faults"]), done.stderr

    write_rows(tmp_path / "tasks.jsonl", [1, 1, 1, None])
    config = write_config(tmp_path, tiny_model, 'tasks.source = "tasks.jsonl"')
    assert evaluate(code=1)[0] == ("001", 0.75, 1)

    (tmp_path / "check.py").write_text("def score(attempt):\n    return 0\n")
    result, log = evaluate(code=0)
    assert result == ("002", 0, 0)
    assert f"not reused. The code that scores the held-out tasks has changed: {tmp_path}/check.py." in log

    (tmp_path / "check.py").write_text(CHECK)
    monkeypatch.setenv("OUTAGE_IS_OVER", "1")
    result, log = evaluate(code=0)
    assert result == ("001", 1, 0) and "has 3 scored episodes" in log


def test_a_resume_names_changed_data_and_does_not_compare_across_it(parts, tiny_model, tmp_path):
    write_rows(tmp_path / "train.jsonl", [1, 0])
    write_rows(tmp_path / "eval.jsonl", [1, 0, 0])
    config = write_config(tmp_path, tiny_model, 'tasks.source = "train.jsonl"\neval.tasks.source = "eval.jsonl"')
    longrein_here("train", config)

    write_rows(tmp_path / "train.jsonl", [1, 0, 1])
    done = longrein_here("train", config, "steps=2")
    assert f"The training tasks in {tmp_path}/train.jsonl have changed: there were 2, and there are 3." in done.stderr
    assert "0.333 before, 0.333 after 2 steps" in done.stdout and "held-out" not in done.stderr

    write_rows(tmp_path / "eval.jsonl", [1, 1])
    done = longrein_here("train", config, "steps=3")
    assert f"{tmp_path}/eval.jsonl have changed: 1 edited (eval:2), 1 removed (eval:3)." in done.stderr
    assert "1.000 after 3 steps. Step 0 has no score that can be compared" in done.stdout
    assert "before" not in done.stdout
