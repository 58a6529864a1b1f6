"""What scored episodes come to, in `metrics.jsonl`, the terminal and Prometheus."""

import functools

import pytest

from longrein.cli.reports import evaluation_text
from longrein.rollout.averages import averages
from longrein.rollout.evaluation import HeldOutSet, summary
from longrein.rollout.groups import ScoredSample
from longrein.tasks.task import Task
from longrein.telemetry.console import figures
from longrein.telemetry.exporters.prometheus import RunCollector
from longrein.types.episodes import Outcome, SampleRef


def sample(reward, metrics=None):
    return ScoredSample(ref=SampleRef("e"), outcome=Outcome(reward=reward, metrics=metrics or {}))


def evaluated(rewards, samples=1, sources=None):
    """`rewards` are by task. A task with fewer than `samples` lost the others to faults."""
    tasks = [Task(name, name, source_name=(sources or {}).get(name, "")) for name in rewards]
    scored = {name: [sample(reward) for reward in own] for name, own in rewards.items()}
    return summary([HeldOutSet(name="", tasks=tasks, samples=samples, temperature=1.0, pass_mark=1.0)], scored)


def test_pass_at_k_is_the_chance_that_k_samples_hold_a_pass():
    metrics = evaluated({"a": [1, 0, 0, 0], "b": [1, 1, 0.5, 1], "c": [0, 0], "d": []}, samples=4)
    assert [metrics[f"eval/pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 / 4, 1.5 / 4, 2 / 4])
    assert (metrics["eval/faults"], metrics["eval/episodes"], metrics["eval/tasks"]) == (6, 10, 4)


def test_faults_stay_in_the_denominator_and_widen_the_interval():
    metrics = evaluated({"a": [1], "b": [1], "c": [], "d": []})
    assert (metrics["eval/reward"], metrics["eval/pass@1"], metrics["eval/reward_scored"]) == (0.5, 0.5, 1)
    assert metrics["eval/pass@1_high"] == 1 > evaluated({"a": [1], "b": [1], "c": [0], "d": [0]})["eval/pass@1_high"]
    text = evaluation_text("model", metrics)
    assert "reward 0.500 over 4 episodes of 4 tasks, with 2 faults" in text and "pass@1    50.0%" in text
    assert figures(metrics) == ["held-out 0.500", "held-out faults 2"]


def test_a_fault_does_not_raise_a_negative_mean():
    assert evaluated({"a": [-3], "b": [-1], "c": []})["eval/reward"] == pytest.approx(-7 / 3)


def test_each_source_has_its_figures_even_if_all_its_episodes_failed():
    sources = {"a": "openai/gsm8k", "b": "openai/gsm8k", "c": "broken"}
    metrics = evaluated({"a": [1], "b": [0.5], "c": []}, sources=sources)
    assert figures(metrics) == ["held-out 0.500 (openai.gsm8k 0.750, broken 0.000)", "held-out faults 1 (broken 1)"]
    assert "broken: reward 0.000 over 1 episode of 1 task, with 1 fault." in evaluation_text("model", metrics)
    samples = [sample for family in RunCollector("r", lambda: metrics, dict).collect() for sample in family.samples]
    passes = {s.labels.get("source"): s.value for s in samples if s.name == "longrein_eval_pass_at"}
    assert passes == {None: pytest.approx(1 / 3), "openai.gsm8k": 0.5, "broken": 0}


def test_a_metric_with_no_prefix_goes_under_verifier():
    metrics = {"loss": 77, "reward": 9, "episodes": 1e308, "verifier/tests": 3, "turns": 2, "broke_verifier": 1}
    line = averages("train", [sample(0.5, metrics)] * 2)
    assert line == {
        "train/reward": 0.5,
        "train/episodes": 2,
        "train/turns": 2,
        "train/broke_verifier": 1,
        "train/verifier/loss": 77,
        "train/verifier/reward": 9,
        "train/verifier/episodes": 1e308,
        "train/verifier/tests": 3,
    }
    assert figures(line) == ["reward 0.500", "broke verifier 100.0%"]
    assert figures(line | {"train/broke_verifier": 0}) == ["reward 0.500"]


def test_a_fault_counts_as_the_lowest_reward_that_an_environment_states():
    class Duel:
        reward_range = (-1, 1)

    tasks = [Task(name, "", env=functools.partial(Duel)) for name in ("won", "lost to a fault")]
    held_out = HeldOutSet(name="", tasks=tasks, samples=1, temperature=1.0, pass_mark=1.0)
    assert summary([held_out], {"won": [sample(1)]})["eval/reward"] == 0
