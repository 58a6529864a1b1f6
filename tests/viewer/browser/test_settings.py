import json

import pytest
from playwright.async_api import expect

from longrein.config.loading import load_config
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.stored_config import store_config
from longrein.runtime.files import write_record
from longrein.runtime.run_folder import SecretDigests
from longrein.telemetry.metrics import MetricsFile
from tests.viewer.pages import IN_BROWSER, NONE, chart, open_afresh, point_at, visit, written_run

pytestmark = IN_BROWSER


@pytest.fixture(scope="module")
def pair(runs):
    """Two runs with the config of a stored one, but for a few changes. Their keys are in clear, as they once were."""
    config = (runs / "stored-run/config.toml").read_text()
    changes = {
        'reduction = "token-mean"': 'reduction = "sequence-mean"',
        'anchor = "sampler"': 'anchor = "recomputed"',
        "0.999,": "0.95,",
        "/tasks.jsonl": "/other.jsonl",
        "steps = 2\n": "steps = 20\n",
        "passes = 1": "passes = 2",
        "weight_decay = 0.0": "weight_decay = 0.1",
        "[engine.env]\n": '[engine.env]\nPIN = "hush-two"\nMODE = "hush-fast"\n',
    }
    other = config
    for old, new in changes.items():
        assert old in other
        other = other.replace(old, new)
    config = config.replace("[engine.env]\n", '[engine.env]\nPIN = "hush-one"\n')
    lines = {step: {"train/reward": step / 10} for step in (1, 2)}
    return written_run(runs / "one", lines, config), written_run(runs / "two", lines, other)


async def listed(page):
    rows = [await row.locator("td").all_text_contents() for row in await page.locator(".settings tbody tr").all()]
    return {key: values for key, *values in rows}


async def test_every_setting_that_differs_is_listed_and_no_secret_is_sent(page, url, pair):
    async with page.expect_response("**/api/differences*") as answer:
        await visit(page, url, "overview", show=json.dumps(["one", "two"]), settings="open")
    assert "hush" not in await (await answer.value).text()
    assert await listed(page) == {
        "steps": ["2", "20"],
        "tasks.source": ["/stored/tasks.jsonl", "/stored/other.jsonl"],
        "engine.env.PIN": ["differs (value 1)", "differs (value 2)"],
        "engine.env.MODE": [NONE, "differs (value 1)"],
        "trainer.reduction": ["token-mean", "sequence-mean"],
        "trainer.anchor": ["sampler", "recomputed"],
        "trainer.betas": ["[0.9, 0.999]", "[0.9, 0.95]"],
        "trainer.passes": ["1", "2"],
        "trainer.weight_decay": ["0.0", "0.1"],
    }


async def test_keys_that_were_not_stored_are_compared_by_their_digests(page, url, runs):
    """The last run has a salt of its own, as if another user had started it."""
    keys = {"key-1": "q7Zp2Lx9Vb4Nc8Rt", "key-2": "Km6Hd3Wy5Fs1Jg0u", "key-3": "q7Zp2Lx9Vb4Nc8Rt"}
    for name, key in (keys | {"key-4": keys["key-1"]}).items():
        run = written_run(runs / name, {})
        if name == "key-4":
            write_record(run.secrets, SecretDigests("another salt", {}))
        table = {"run_dir": str(run.path), "model": "model", "harness": {"command": ["agent"], "env": {"PAT": key}}}
        store_config(run, load_config(table, [], RunConfig))

    await visit(page, url, "overview", show=json.dumps(list(keys)))
    assert await listed(page) == {"harness.env.PAT": ["differs (value 1)", "differs (value 2)", "differs (value 1)"]}
    await page.get_by_label("Chart key-2").uncheck()
    await expect(page.locator(".settings")).to_have_text("No stored setting differs between these runs.")
    await visit(page, url, "overview", show=json.dumps(["key-1", "key-4"]))
    assert await listed(page) == {"harness.env.PAT": ["may differ", "may differ"]}


async def test_what_is_open_typed_or_pointed_at_outlasts_a_step_and_the_list_is_in_the_address(page, url, pair):
    async def take_step(step):
        MetricsFile(pair[0].metrics).append(step, {"train/reward": step / 10})
        await expect(
            page.locator(".runs tr", has=page.get_by_label("Chart one")).locator(".figure").first
        ).to_have_text(str(step))

    await visit(page, url, "overview", show=json.dumps(["one", "two"]))
    await expect(settings := page.locator(".settings table")).to_be_hidden()
    await page.get_by_text("9 settings differ").click()
    await page.get_by_label("Metric", exact=True).press_sequentially("train/rew")
    await take_step(3)
    await page.keyboard.type("ard")
    await expect(page.get_by_label("Metric", exact=True)).to_have_value("train/reward")
    await expect(settings).to_be_visible()

    await page.mouse.move(0, 0)
    await point_at(chart(page, "Reward"), 2)
    await take_step(4)
    await take_step(5)
    await expect(chart(page, "Reward").locator("figcaption .note")).to_have_text("step 2")
    await open_afresh(page, page.url)
    await expect(settings).to_be_visible()
