import re
import shutil

import msgspec
from playwright.async_api import expect

from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.timeline import TimelineFile
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import EpisodeRecord, Outcome
from tests.viewer.pages import IN_BROWSER, visit, written_run

pytestmark = IN_BROWSER


async def test_every_stage_has_its_own_colour_and_the_timeline_zooms(page, url, trained):
    await visit(page, url, "timeline", run="trained")
    names = await page.locator(".legend > span").all_inner_texts()
    assert set(names) >= {"sandbox", "queue", "generation", "grading", "cleanup"}
    assert set(names) >= {"step", "wait", "train", "publish", "update", "evaluation", "checkpoint"}
    swatches = page.locator(".legend .swatch")
    colours = await swatches.evaluate_all("swatches => swatches.map(s => getComputedStyle(s).backgroundColor)")
    assert len(set(colours)) == len(names)

    await expect(episodes := page.locator(".tracks a")).to_have_count(len(trained))
    box = await page.locator(".tracks").bounding_box()
    await page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 30)
    await page.mouse.down()
    await page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 30, steps=3)
    await page.mouse.up()
    await expect(page).to_have_url(re.compile("start=.*end="))
    await expect(episodes).not_to_have_count(len(trained))
    await page.get_by_role("link", name="Whole run").click()
    await expect(episodes).to_have_count(len(trained))
    await episodes.last.locator("rect").first.click(position={"x": 1, "y": 2}, force=True)
    await expect(page.locator(".labels")).to_contain_text("generation")


async def test_all_of_a_spans_figures_are_in_sight_and_rounded(page, url, trained):
    episode = trained[0]
    tooltip = page.get_by_role("tooltip")
    await visit(page, url, "episode", run="trained", id=episode["id"], tab="timeline")
    rows = await page.locator(".labels div").all_text_contents()
    for name in ("agent", "cleanup", "generation"):
        await page.locator(".tracks svg").nth(rows.index(name)).locator("rect").first.hover(force=True)
        await expect(tooltip.locator("b")).to_have_text(name)
        await expect(tooltip).to_be_in_viewport(ratio=1)
        assert await tooltip.evaluate("box => box.scrollWidth <= box.clientWidth")
        assert not re.search(r"\d\.\d{4}", await tooltip.inner_text())
    figures = dict(zip(*[await tooltip.locator(tag).all_text_contents() for tag in ("dt", "dd")], strict=True))
    assert figures["usage.output_tokens"] == str(episode["turns"][0]["completion_tokens"])
    assert figures["policy.version"] == "0"


async def test_the_time_between_calls_is_shown_as_tools(page, url, agent):
    await visit(page, url, "timeline", run="agent")
    await expect(page.locator(".legend")).to_contain_text("tools")


async def test_a_run_that_was_resumed_after_80_hours_shows_its_steps(page, url, runs):
    """The stored run takes its steps again, and the episode that was cut off is ended only then."""
    run = RunFolder(shutil.copytree(runs / "stored-run", runs / "resumed", ignore=shutil.ignore_patterns("evals")))
    timeline = TimelineFile(run.timeline)
    spans = timeline.read()
    stopped = max(span.ended for span in spans)
    shift = stopped + 80 * 3600 - min(span.started for span in spans)
    for span in spans:
        timeline.append(msgspec.structs.replace(span, started=span.started + shift, ended=span.ended + shift))
    with TrajectoryWriter(run.trajectories / "gateway-1.sqlite") as shard:
        await shard.add_episode(EpisodeRecord("0" * 16, stopped), None)
        cut_off = EpisodeRecord(
            "0" * 16, stopped, status="failed", outcome=Outcome(fault="Lost."), ended=stopped + shift
        )
        await shard.update_episode(cut_off)

    async def step_widths():
        steps = page.locator(".tracks svg").first.locator("rect")
        return await steps.evaluate_all("steps => steps.map(step => step.getBoundingClientRect().width)")

    await visit(page, url, "timeline", run="resumed")
    await expect(note := page.locator(".heading .note")).to_contain_text("The axis leaves out 80 h")
    await expect(page.locator(".cut")).to_have_count(1)
    widths = await step_widths()
    assert len(widths) == 4 and min(widths) > 10
    before = await note.text_content()
    await page.get_by_role("link", name="Zoom in").click()
    await expect(note).not_to_have_text(before)
    assert max(await step_widths()) > 20


async def test_no_time_on_the_axis_is_cut_off(page, url, runs):
    run = written_run(runs / "forty-seconds", {})
    span = TimelineFile(RunFolder(runs / "stored-run").timeline).read()[0]
    TimelineFile(run.timeline).append(msgspec.structs.replace(span, started=1000, ended=1040.1))
    await visit(page, url, "timeline", run="forty-seconds")
    await expect(page.locator(".mark").nth(7)).to_have_text("35 s")
    assert await page.locator(".tracks").evaluate("tracks => tracks.scrollWidth <= tracks.clientWidth")
