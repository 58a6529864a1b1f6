import pytest
from playwright.async_api import expect

from tests.support.gateway import gateway_rig, user
from tests.viewer.pages import IN_BROWSER, NONE, fact, open_afresh, visit
from tests.viewer.scenes import MARKUP

pytestmark = IN_BROWSER


async def open_newest(page, url, run, **filters):
    await visit(page, url, "episodes", run=run, **filters)
    await page.locator("tbody .id").first.click()
    await expect(page.locator(".facts")).to_be_visible()


async def test_the_verifiers_command_exit_code_and_output_are_shown(page, url, chores):
    await visit(page, url, "episode", run="chores", id=chores["silent"])
    await page.get_by_role("link", name="Verifier and logs").click()
    await expect(page.locator(".verifier > *")).to_have_text(
        ["Verifier", "$ test -f made\nExit code 1.", "It gave no output."]
    )
    await visit(page, url, "episode", run="chores", id=chores["moved"], tab="logs")
    await expect(page.locator(".verifier .passage").first).to_contain_text("Exit code 1.")
    await expect(page.locator(".verifier .passage").last).to_have_text(
        "Expected [basket.txt engine.txt garden.txt], and found [basket.txt engine.txt]."
    )


async def test_an_episode_with_no_record_of_a_verifier_says_why(page, url, agent):
    for run, filters, reason in (
        ("stored-run", {}, "Its command was not stored with this episode."),
        ("agent", {"status": "failed"}, "The episode failed before any verifier ran."),
        ("agent", {"task": "notes-1"}, "The reward was sent to the gateway."),
    ):
        await open_newest(page, url, run, **filters)
        await page.get_by_role("link", name="Verifier and logs").click()
        await expect(page.locator(".verifier")).to_contain_text(reason)


async def test_an_episode_shows_its_calls_logs_and_tokens(page, url, agent):
    episode = agent[0]
    await visit(page, url, "episode", run="agent", id=episode["id"])
    await expect(page.locator(".about b")).to_have_text(["system", "user", *["assistant", "tool"] * 2, "assistant"])
    await expect(page.locator(".call").first).to_have_text("runcommandcat cart.py")
    await expect(page.locator(".reasoning").first).to_contain_text("I should read the function first.")
    await page.get_by_role("link", name="Verifier and logs").click()
    await expect(page.locator("section .passage")).to_have_text(["test_empty PASSED", episode["logs"]["stdout"]])

    await page.get_by_role("link", name="Tokens", exact=True).click()
    mask = episode["sequences"][0]["loss_mask"]
    logprobs = episode["sequences"][0]["logprobs"]
    await page.locator(".tokens").focus()
    await page.keyboard.press("ArrowDown")
    first = mask.index(1)
    await expect(page.locator(".readout")).to_contain_text(f"position {first:,}")
    shown = await page.locator(".readout span", has_text="logprob").text_content()
    assert float(shown.split()[1]) == pytest.approx(logprobs[first], rel=0.005)
    await page.keyboard.press("End")
    await expect(trained := page.locator(".tokens .trained")).to_have_count(sum(mask))
    places = await trained.evaluate_all("tokens => tokens.map(token => +token.dataset.at)")
    assert places == [place for place, is_trained in enumerate(mask) if is_trained]
    colours = {}
    for mode in ("trained", "version", "logprob"):
        await page.get_by_label("Colour").select_option(mode)
        odd = page.locator(".trained:nth-child(odd)")
        colours[mode] = set(await odd.evaluate_all("tokens => tokens.map(t => getComputedStyle(t).backgroundColor)"))
    assert len(colours["trained"]) == 1 and len(colours["version"]) == 2 and len(colours["logprob"]) > 10


async def test_an_answer_that_a_schema_bound_is_not_shown_as_trained(page, url, runs, qwen3):
    thought = "<think>\nHm.\n</think>\n\n"
    async with gateway_rig(qwen3, runs / "bound") as rig:
        rig.replies[:] = [thought + "Yes", "{}"]
        await rig.chat(episode := await rig.open(), [user("Q")], response_format={"type": "json_object"})
    await visit(page, url, "episode", run="bound", id=episode["id"], tab="tokens")
    await expect(page.locator(".legend")).to_contain_text(f"{len(rig.encode(thought))} trained3 sampled, not trained")
    await page.locator(".tokens").focus()
    await page.keyboard.press("ArrowDown")
    await page.keyboard.press("ArrowDown")
    await expect(page.locator(".readout")).to_contain_text("not trained: bound by a schema")
    assert "".join(await page.locator(".tokens .trained").all_text_contents()) == thought


async def test_a_calls_numbers_are_shown_as_they_were_spelled(page, url, runs, qwen3):
    call = {"name": "run", "arguments": '{"python": 3.10, "id": 12345678901234567890}'}
    asked = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]}
    async with gateway_rig(qwen3, runs / "numbers") as rig:
        await rig.chat(episode := await rig.open(), [user("Q"), asked, user("So?")])
    await visit(page, url, "episode", run="numbers", id=episode["id"])
    await expect(page.locator(".call dd")).to_have_text(["3.10", "12345678901234567890"])


async def test_each_branch_has_its_cause_its_conversation_and_its_tokens(page, url, agent):
    episode = agent[0]
    await visit(page, url, "episode", run="agent", id=episode["id"])
    await page.get_by_role("link", name="Branches (2)").click()
    await expect(page.locator(".fork")).to_contain_text("a new conversation began")
    await page.locator(".branch").last.get_by_role("link", name="Conversation").click()
    await expect(page.locator(".sampled")).to_contain_text("not trained: greedy")
    await page.get_by_role("link", name="Tokens", exact=True).click()
    for branch in (1, 0):
        await page.get_by_label("Branch", exact=True).select_option(str(branch))
        count = len(episode["sequences"][branch]["token_ids"])
        await expect(page.locator(".tokens")).to_have_attribute("aria-label", f"{count:,} tokens")


async def test_the_chosen_turn_token_and_colour_are_in_the_address(page, url, agent):
    start = agent[0]["turns"][2]["prompt_tokens"]
    readout = page.locator(".readout span").first
    await visit(page, url, "episode", run="agent", id=agent[0]["id"], tab="tokens")
    await page.get_by_label("Turn", exact=True).select_option(label="Turn 2")
    await open_afresh(page, page.url)
    await expect(page.get_by_label("Turn", exact=True)).to_have_value(str(start))
    await expect(readout).to_have_text(f"position {start:,}")

    await page.locator(f"[data-at='{start + 1}']").click()
    await page.mouse.move(0, 0)
    await page.keyboard.press("ArrowRight")
    await page.get_by_label("Colour").select_option("logprob")
    await page.get_by_role("link", name="Conversation").click()
    await expect(page.locator(".sampled", has_text="turn 2")).to_be_in_viewport()
    await page.get_by_role("link", name="Tokens", exact=True).click()
    await open_afresh(page, page.url)
    await expect(readout).to_have_text(f"position {start + 2:,}")
    await expect(page.locator(".tokens .chosen")).to_be_in_viewport()
    await expect(page.get_by_label("Colour")).to_have_value("logprob")


async def test_each_policy_has_its_turns_versions_and_reward(page, url, team):
    await visit(page, url, "episode", run="team", id=team)
    await expect(fact(page, "Versions")).to_have_text("writer 0 to 1, critic 0")
    await expect(fact(page, "Reward of critic")).to_have_text("0.25")
    await expect(fact(page, "Sampled tokens")).to_contain_text("without 1 hosted turn")
    picker = page.get_by_label("Branch", exact=True)
    shown = []
    for branch in range(await picker.locator("option").count()):
        await visit(page, url, "episode", run="team", id=team, branch=branch)
        shown.append(await page.locator(".sampled .tag").all_text_contents())
    assert sorted(shown) == [["critic"], ["guest", "not trained: a hosted model"], ["writer", "reward 0.3", "writer"]]


async def test_a_hosted_model_has_no_tokens_and_no_version_rather_than_zero(page, url, hosted_evaluation):
    await visit(page, url, "episodes", run=hosted_evaluation, min_reward=1)
    figures = page.locator("tbody tr").first.locator(".figure")
    await expect(figures).to_contain_text(["1", "1", NONE, "s", NONE])
    await page.locator("tbody .id").first.click()
    await expect(fact(page, "Sampled tokens")).to_have_text(NONE)
    await expect(fact(page, "Versions")).to_have_text(NONE)
    await page.get_by_role("link", name="Tokens", exact=True).click()
    await expect(page.get_by_text("A hosted model gives only text.")).to_be_visible()
    await page.get_by_role("link", name="Verifier and logs").click()
    await expect(page.locator(".verifier")).to_contain_text("check.py:score.\nIt returned 1.")
    await page.locator(".tabs").get_by_role("link", name="Timeline").click()
    row = await page.locator(".labels div").all_text_contents()
    await page.locator(".tracks svg").nth(row.index("generation")).locator("rect").hover()
    await expect(page.get_by_role("tooltip")).to_contain_text("finish_reason")
    await expect(page.get_by_role("tooltip")).not_to_contain_text("tokens")


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
async def test_markup_stays_text_and_no_page_is_wider_than_the_window(page, url, agent, width, scheme):
    await page.set_viewport_size({"width": width, "height": 800})
    await page.emulate_media(color_scheme=scheme)
    tabs = ("conversation", "tokens", "branches", "logs", "timeline")
    views = [("episode", {"id": agent[2]["id"], "tab": tab}) for tab in tabs]
    views += [("episodes", {"task": MARKUP}), ("task", {"task": MARKUP}), ("overview", {}), ("timeline", {})]
    for view, params in [*views, (MARKUP[:9], {})]:
        await visit(page, url, view, run="agent", **params)
        if view.startswith(("episode", "task")):
            text = await page.locator(".conversation" if params.get("tab") == "conversation" else "main").text_content()
            assert MARKUP in text
        assert await page.locator("main :is(img, script)").count() == 0 and await page.evaluate("window.ran") is None
        assert await page.evaluate("document.documentElement.scrollWidth") <= width, (view, params)


async def test_the_browser_refuses_to_parse_any_string_as_markup(browser, url):
    async with await browser.new_page() as page:
        await page.goto(url)
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>markup</b>'")


async def test_a_wrong_link_says_what_is_wrong(page, url):
    for view, params, words in (
        ("episode", {"run": "stored-run", "id": "gone"}, "no episode 'gone'"),
        ("episode", {"run": "stored-run"}, "names no episode"),
        ("episodes", {"run": "third"}, "no run 'third'"),
        ("task", {"run": "stored-run", "task": "other"}, "none of this task"),
        ("overview", {"show": "[oops"}, "not a list of runs"),
        ("nothing", {}, "no view named"),
    ):
        await visit(page, url, view, **params)
        await expect(page.locator(".empty")).to_contain_text(words)
