"""The inspector, in Chromium, against a real server."""

import os
import re
import shutil

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from kcode_session_history import Phase, SessionHistory
from kcode_session_history._reports import edges
from kcode_session_history.chatend import BoxOwner, Note, ToolInvoked
from kcode_session_history.domain.machines import LifecycleMachine
from kcode_session_history.http import create_app
from tests.web.scenes import DATA, HOSTILE, chat, damage, fail, long_chat

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def inspect(serve, browser):
    """Opens the page. A script's error, a breach of the policy or an outside request fails."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda it: "Failed to load" in it.text or faults.append(it.text))

    def open_page(history, session_id=None, fragment="", **options):
        url = serve(create_app(history, **options or {"allow_anonymous": True}))
        page.on("request", lambda it: it.url.startswith(url) or faults.append(it.url))
        page.goto(f"{url}/#session={session_id}" if session_id else url + fragment)
        return page

    yield open_page
    page.close()
    assert faults == []


def input_at(page, event_id):
    expect(page.locator("#input")).to_have_attribute("data-at", str(event_id))
    return page.locator("#input").text_content()


def test_an_operator_finds_a_failed_session_and_retries_it(memory, inspect):
    chat(memory, "Another one")
    session = chat(memory, "When is high water?")
    memory.request_stop(session.id, idempotency_id="s")
    fail(memory, session.id)
    page = inspect(memory)
    expect(page.locator("#sessions a")).to_have_count(2)
    page.get_by_role("button", name="Failed").click()
    expect(page.locator("#sessions a")).to_have_count(1)
    page.get_by_role("link", name="When is high water?").click()

    expect(page.locator("#diagnosis")).to_contain_text("the graph is down")
    expect(page.locator(".state.lit text")).to_have_text("Failed")
    drawn = {edge[:2] for edge in edges(LifecycleMachine) if edge.source != edge.target}
    expect(page.locator(".edge")).to_have_count(len(drawn))
    expect(page.locator(".state")).to_have_count(len(Phase))
    expect(page.locator("#plot text.limit")).to_have_text("limit 2,800")
    expect(page.locator("#usage")).to_contain_text(re.compile(r"1,234.*56.*\$0\.0125"))
    expect(page.locator("button.row", has_text="Fetched page")).to_contain_text("summarized, stale")
    for tab, text in {"Stops": "Stop the turn", "Failures": "Attempt 1 at commit"}.items():
        page.get_by_role("tab", name=tab).click()
        expect(page.locator("#panel")).to_contain_text(text)

    page.get_by_role("button", name="Retry ingress").click()
    expect(page.locator(".state.lit text")).to_have_text("Pending")
    assert memory.get(session.id).phase is Phase.INGRESS_PENDING


def test_the_slider_shows_the_exact_input_of_a_completed_session(memory, inspect):
    session = chat(memory, "\n  spaces\r\n\tand 🌊\0\n\n", size=200_000)
    state = session.state.at(7)
    memory.finish(session.id)
    page = inspect(memory, session.id)
    assert input_at(page, 7) == state.render()
    for event_id in (3, 0, 5, 4):
        page.locator("#slider").fill(str(event_id))
        assert input_at(page, event_id) == state.at(event_id).render()
    expect(page.locator("#plot text.limit")).to_have_text("limit 140,000, far above")
    assert page.locator("main").evaluate("main => main.scrollTop") == 0
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save").click()
    assert saving.value.path().read_bytes().decode() == state.at(4).render()


def test_stored_text_stays_text_and_a_live_session_is_followed(memory, inspect):
    session = chat(memory, HOSTILE)
    session.create_box("<img src=x>", BoxOwner.tool("<img src=y>", "slot"), HOSTILE)
    session.record(ToolInvoked(tool_instance="t", tool_name=HOSTILE))
    memory.enqueue_command(session.id, idempotency_id="c", kind=HOSTILE, payload=HOSTILE)
    memory.checkpoint(session.id, {HOSTILE: HOSTILE}, expected_version=None)
    page = inspect(memory, session.id)
    assert HOSTILE in input_at(page, 9)
    for place in ("#title", "#sessions", "#diagnosis"):
        expect(page.locator(place)).to_contain_text("<img src=x")
    for tab in ("Boxes", "Events", "Commands", "State"):
        page.get_by_role("tab", name=tab).click()
        expect(page.locator("#panel")).to_contain_text("<img src=x")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.title() == "Session history"

    session.create_box("Reply", BoxOwner.KENNEDY, "Later.")
    assert input_at(page, 10) == session.state.at(10).render()


def test_the_page_asks_for_the_token_until_it_is_right(memory, inspect):
    page = inspect(memory, chat(memory, "When?").id, token="sesame")
    for token, hint in {"wrong": "kept in this tab", "sesame": "refused"}.items():
        expect(page.locator("dialog[open]")).to_contain_text(hint)
        expect(page.locator("#sessions a")).to_have_count(0)
        page.get_by_label("Bearer token").fill(token)
        page.keyboard.press("Enter")
    assert "When?" in input_at(page, 7)
    page.reload()
    assert "When?" in input_at(page, 7)
    assert "sesame" not in page.url


def test_a_sign_in_address_works_once_and_leaves_no_secret_behind(memory, inspect):
    session = chat(memory, "When?")
    page = inspect(memory, fragment="/#sign-in=once", token="sesame", sign_in_code="once")
    expect(page.locator("#sessions a")).to_have_count(1)
    url = page.url
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", url)
    assert page.context.cookies() == []
    assert page.evaluate("localStorage.length") == 0
    page.go_back()
    assert page.url == "about:blank"

    page.goto(url)
    page.evaluate("sessionStorage.clear()")
    page.goto(f"{url}#sign-in=once&session={session.id}")
    expect(page.locator("dialog[open]")).to_contain_text("no longer signs in")
    assert page.url == f"{url}#session={session.id}"


def test_only_what_is_in_view_is_built_for_a_large_store(memory, inspect):
    for number in range(120):
        wanted = memory.start(idempotency_id=str(number), effective_context_tokens=9).value
    session = long_chat(memory, 10_000)
    page = inspect(memory, session.id)
    assert input_at(page, 10_000) == session.state.at(10_000).render()
    expect(page.locator("#plot text.limit")).to_have_text("limit 1,400,000")
    page.locator("#at").fill("4321")
    assert input_at(page, 4321) == session.state.at(4321).render()
    expect(page.locator(".touched")).to_be_in_viewport()
    page.get_by_role("tab", name="Events").click()
    expect(page.locator(".row.current")).to_contain_text("line 4321.")
    assert page.locator(".row").count() < 40

    for count in (50, 100, 121):
        expect(page.locator("#sessions a")).to_have_count(count)
        page.locator("#sessions").evaluate("list => list.scrollTop = list.scrollHeight")
    page.locator("#find").fill(wanted.id[:13])
    expect(page.locator("#sessions a")).to_have_text([wanted.id])


def test_a_session_that_cannot_be_replayed_or_read_says_so(tmp_path, inspect):
    shutil.copytree(DATA / "mixed-1/data", tmp_path / "data")
    damage(next(tmp_path.rglob("1590aa8a*.session-log")))
    with SessionHistory.open(tmp_path / "data", read_only=True) as history:
        page = inspect(history)
        page.get_by_role("link", name="active-commands").click()
        expect(page.locator("#event")).to_contain_text("cannot be replayed")
        expect(page.locator("#diagnosis")).to_contain_text("Command 2 (message)")
        expect(page.locator("#panel")).to_contain_text("Be brief.")
        page.get_by_role("link", name="Damaged").click()
        expect(page.get_by_role("alert")).to_contain_text("stored data is damaged")
        expect(page.locator(".state.lit text")).to_have_text("Failed")


def test_the_pages_policy_allows_only_its_own_script_and_style(memory):
    policy = (
        TestClient(create_app(memory, allow_anonymous=True))
        .get("/")
        .headers["content-security-policy"]
    )
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert rules["default-src"] == rules["frame-ancestors"] == rules["trusted-types"] == "'none'"
    assert all(re.fullmatch(r"'sha256-\S+'", rules[it]) for it in ("script-src", "style-src"))


def test_the_plot_of_a_long_log_is_true_and_keeps_a_peak(memory):
    session = long_chat(memory, 1201)
    peak = session.create_box("Huge", BoxOwner.CONTROLLER, "x" * 1_000_000)
    session.dehydrate_boxes([peak])
    session.record(Note(label="end"))
    log = (
        TestClient(create_app(memory, allow_anonymous=True))
        .get("/inspector/log", params={"id": session.id})
        .json()
    )
    sizes = {event_id: tokens for event_id, tokens, _ in log["sizes"]}
    assert len(sizes) < 500
    assert max(sizes, key=sizes.get) == peak
    for event_id in (0, 600, peak, 1204):
        assert sizes[event_id] == session.state.at(event_id).status().current_context_tokens
