import asyncio
import unicodedata

import pytest
from playwright.async_api import expect

from tests.viewer.pages import IN_BROWSER, open_afresh, short, visit

pytestmark = IN_BROWSER


def ids(page):
    return page.locator("tbody .id")


def search_box(page):
    return page.get_by_role("searchbox")


def newest_first(episodes, holds):
    return short(episode for episode in sorted(episodes, key=lambda episode: -episode["opened"]) if holds(episode))


async def test_episodes_are_counted_paged_sorted_filtered_and_opened_from_the_keyboard(page, url, trained):
    episodes = sorted(trained, key=lambda episode: -episode["opened"])
    await visit(page, url, "episodes", run="trained")
    await expect(ids(page)).to_have_text(short(episodes[:50]))
    await expect(page.locator(".count")).to_have_text(f"50 of {len(episodes)} episodes")
    await page.get_by_role("link", name="Next page").click()
    await expect(ids(page)).to_have_text(short(episodes[50:]))
    await page.get_by_label("Kind").select_option("evaluation")
    await expect(page.locator(".count")).to_have_text("8 episodes")
    await page.get_by_label("Kind").select_option("training")
    await page.get_by_role("link", name="Reward").click()
    best = sorted((row for row in episodes if not row["evaluation"]), key=lambda row: -row["reward"])
    await expect(ids(page)).to_have_text(short(best[:50]))
    for key in ("j", "j", "j", "k", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator("h1")).to_contain_text(best[1]["id"])
    await page.go_back()
    await expect(ids(page)).to_have_text(short(best[:50]))
    await page.get_by_label("Reward ≥").fill("2")
    await expect(page.get_by_text("No episode matches")).to_be_visible()


async def test_typing_goes_on_after_enter_and_the_cross_ends_the_search(page, url, agent):
    await visit(page, url, "episodes", run="agent")
    await page.keyboard.press("/")
    await page.keyboard.type("ladder\n")
    await expect(page.locator(".count")).to_have_text("2 matches among 7 episodes")
    await page.keyboard.type(".txt")
    await expect(ids(page)).to_have_count(1)
    await expect(search_box(page)).to_have_value("ladder.txt")
    box = await search_box(page).bounding_box()
    await page.mouse.click(box["x"] + box["width"] - 17, box["y"] + box["height"] / 2)
    await expect(search_box(page)).to_have_value("")
    await expect(ids(page)).to_have_count(7)
    assert "search" not in page.url


async def test_what_is_typed_while_the_list_loads_stays_as_typed(page, url, agent):
    async def slowly(route):
        await asyncio.sleep(0.2)
        await route.continue_()

    await visit(page, url, "episodes", run="agent")
    await page.route("**/api/episodes*", slowly)
    await search_box(page).press_sequentially("ladder\n")
    await page.keyboard.press("Tab")
    await page.keyboard.type("OTES-2", delay=300)
    await expect(page.locator(".count")).to_have_text("2 matches among 2 episodes")
    await expect(search_box(page)).to_have_value("ladder")
    await expect(page.get_by_label("Task", exact=True)).to_have_value("OTES-2")
    await expect(page.locator(".filters").get_by_text("Task", exact=True)).to_be_visible()
    await page.unroute_all(behavior="ignoreErrors")
    await page.go_back()
    await expect(page.get_by_label("Task", exact=True)).to_have_value("")
    await expect(search_box(page)).to_have_value("ladder")


async def test_filters_outlast_a_visit_to_another_view_or_run(page, url, agent):
    await visit(page, url, "episodes", run="agent")
    await search_box(page).fill("ladder")
    await page.get_by_role("link", name="Timeline").click()
    await expect(page.locator("h1")).to_have_text("Timeline")
    await page.get_by_role("link", name="Episodes", exact=True).click()
    await expect(search_box(page)).to_have_value("ladder")
    await page.get_by_label("Run", exact=True).select_option("stored-run")
    await expect(page.get_by_text("No episode matches")).to_be_visible()
    await expect(search_box(page)).to_have_value("ladder")
    await page.get_by_role("link", name="Clear").click()
    await expect(search_box(page)).to_have_value("")


async def test_a_reward_is_read_as_people_write_it_and_a_mistake_leaves_the_controls(page, url, agent):
    await visit(page, url, "episodes", run="agent")
    at_most = page.get_by_label("Reward ≤")
    for text, most in ((".5", 0.5), ("0.", 0), (" +25e-2 ", 0.25)):
        await at_most.fill(text)
        expected = newest_first(
            agent, lambda episode, most=most: episode["reward"] is not None and episode["reward"] <= most
        )
        await expect(ids(page)).to_have_text(expected)
    await at_most.fill("half")
    await expect(page.get_by_role("alert")).to_contain_text('"Reward ≤" needs a number, such as 0.5.')
    await open_afresh(page, page.url)
    await expect(at_most).to_have_value("half")
    await at_most.fill("")
    await expect(ids(page)).to_have_count(7)
    await expect(page.locator("tbody .reward", has_text="0.9996")).to_have_count(1)


@pytest.mark.parametrize(
    ("search", "marked", "matches", "where"),
    [
        ('"needle x"', '"needle x"', 1, ".call"),
        ("résumé.txt ", "résumé.txt", 1, ".call"),
        (unicodedata.normalize("NFD", "RÉSUMÉ"), "résumé", 1, ".call"),
        ("cart.py pytest -q", "cart.py pytest -q", 3, ".call"),
        ("RESULT = prices[0]", "result = prices[0]", 3, ".message.tool"),
        ("look_up", "look_up", 6, ".message.tools"),
        ("agent finished", "agent finished", 3, "section"),
    ],
)
async def test_a_search_finds_text_as_it_is_shown_and_leads_to_it(page, url, agent, search, marked, matches, where):
    await visit(page, url, "episodes", run="agent")
    await search_box(page).fill(search)
    await expect(page.locator("tbody mark")).to_have_text([marked] * matches)
    await ids(page).first.click()
    await expect(page.locator(f"{where} mark")).to_be_in_viewport()


async def test_a_short_id_finds_and_opens_its_episode_within_the_other_filters(page, url, agent):
    [episode] = [episode for episode in agent if episode["task"] == "notes-1"]
    for search in (episode["id"], episode["id"][:8]):
        await visit(page, url, "episodes", run="agent", search=search)
        await expect(ids(page)).to_have_text(short([episode]))
        await page.get_by_label("Status").select_option("failed")
        await expect(page.get_by_text("No episode matches")).to_be_visible()
    await visit(page, url, "episode", run="agent", id=episode["id"][:8])
    await expect(page.locator("h1")).to_contain_text(episode["id"])
