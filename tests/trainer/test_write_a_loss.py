"""The examples of docs/how-to/write-a-loss.md, named as its tables name them, against gradients worked out by hand."""

import math
import re
import runpy
import tomllib

import pytest
import tomli_w

from tests.support.commands import REPOSITORY, longrein, read_lines
from tests.support.toy import write_config
from tests.trainer.episodes import Call
from tests.trainer.test_recipes import says, step

PAGE = (REPOSITORY / "docs/how-to/write-a-loss.md").read_text()


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


LOSS, ADVANTAGE, CORRECTIONS = (tomllib.loads(block)["trainer"] for block in blocks("toml")[:3])


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    for code in blocks("python"):
        (tmp_path / re.match(r"# (\w+\.py)", code)[1]).write_text(code)
    monkeypatch.chdir(tmp_path)


def sampled_with_ratios(tokens, ratios):
    """Return an episode whose tokens are `ratios` times as likely now as they were. Now, each has the logprob -1."""
    return [Call([0], tokens, logprobs=[-1 - math.log(ratio) for ratio in ratios])]


def token_weights(groups, table):
    """Return the factor by which the step raises the logprob of each of the tokens 1 to 4."""
    slopes, _ = step(groups, table)
    return pytest.approx((slopes[0, 1:5] * -4).tolist())


def test_the_loss_caps_only_the_bad_tokens():
    group = [(sampled_with_ratios([1, 2], [0.5, 4]), 2.0), (sampled_with_ratios([3, 4], [0.5, 4]), 0.0)]
    assert token_weights([group], LOSS) == [1, 1, -0.5, -2]


def test_the_check_prints_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    runpy.run_path("try_tapered.py")
    assert capsys.readouterr().out == blocks("text")[0]


def test_the_survey_drops_a_whole_episode():
    group = [(sampled_with_ratios([1, 2], [0.5, 1]), 2.0), (sampled_with_ratios([3, 4], [0.5, 1]), 0.0)]
    assert token_weights([group], {"loss": {"kind": "drift.py:DropDrifted"}}) == [0.5, 1, 0, 0]


def test_the_advantages_compare_a_group_and_discount_a_reward():
    group = [(says([1]), 0.0), (says([2]), 1.0), (says([3, 4]), 5.0)]
    assert token_weights([group], {"advantage": {"kind": "baselines.py:Median"}}) == [-1, 0, 4, 4]
    assert token_weights([group], ADVANTAGE) == [-2, -1, 0.5, 3]


def test_the_corrections_are_multiplied():
    group = [(sampled_with_ratios([1, 2], [0.5, 4]), 2.0), (sampled_with_ratios([3, 4], [1, 0.1]), 0.0)]
    assert token_weights([group], CORRECTIONS) == [0.5, 2, 0, 0]


@pytest.mark.slow
def test_a_run_trains_with_all_three(tiny_model, tmp_path):
    config = write_config(tmp_path, tiny_model)
    table = tomllib.loads(config.read_text())
    table["trainer"] |= LOSS | ADVANTAGE | CORRECTIONS
    config.write_text(tomli_w.dumps(table))
    longrein("train", config, "steps=1")
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last["train/updates"] == 1
    assert last["train/grad_norm"] > 0
    assert last["train/masked_share"] == 0
