"""What the browser tests of the viewer's pages share."""

from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from longrein.runtime.run_folder import RunFolder, RunRecord
from longrein.telemetry.metrics import MetricsFile

IN_BROWSER = [pytest.mark.real(area="telemetry"), pytest.mark.asyncio(loop_scope="session")]
"""The tests share one browser, and so one event loop."""
NONE = "\N{EN DASH}"
expect.set_options(timeout=20_000)


async def visit(page, url, view, **params):
    await open_afresh(page, f"{url}#/{view}?{urlencode(params)}")


async def open_afresh(page, address):
    """As someone would who was sent the link."""
    await page.goto("about:blank")
    await page.goto(address)
    await page.wait_for_selector("main[aria-busy=false]")


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))


async def point_at(figure, step):
    """Walks back from a chart's last step with the arrow key."""
    await figure.locator("> svg").focus()
    for _ in range(100):
        await figure.page.keyboard.press("ArrowLeft")
        if await figure.locator("figcaption .note").text_content() == f"step {step}":
            return
    raise AssertionError(f"The chart has no step {step}.")


def fact(page, name):
    return page.locator(".facts div", has=page.get_by_text(name, exact=True)).locator("dd")


def short(episodes):
    return [episode["id"][:8] for episode in episodes]


def written_run(path, lines, config="", command="train"):
    """A run folder with these lines of metrics, by step, and no episodes."""
    path.mkdir(parents=True)
    run = RunFolder(path)
    run.write_record(RunRecord(command=command, model="model", chat_template="", history="sent"))
    run.config.write_text(config)
    for step, line in lines.items():
        MetricsFile(run.metrics).append(step, line)
    return run
