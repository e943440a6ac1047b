"""The built-in page in a real Chromium, against a real server that has an API key."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from draftwood.server.telemetry.dashboard.charts import SECTIONS
from tests.models import SMALL
from tests.server.running import serve

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
KEY = "page-key"
MARKUP = "<b>bold</b> <img src=x> "
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def server():
    with serve(SMALL, "--quantize", "int8", "--draft", "lookup", "--tree-rows", 6, key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def locked(browser, server):
    """The page as first opened. It must raise no error, and ask nothing of any other host."""
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    assert page.goto(f"{server.url}/dashboard").status == 401
    yield page
    page.close()
    assert not errors and all(url.startswith(server.url) and KEY not in url for url in urls)


def unlock(page, key=KEY):
    page.get_by_label("This server needs its API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def generate(page, prompt, tokens):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Tokens").fill(str(tokens))
    page.get_by_label("Chat template").uncheck()
    page.get_by_role("button", name="Generate").click()


def test_the_page_shows_nothing_until_it_has_the_right_key(locked):
    unlock(locked, "wrong")
    expect(locked.get_by_role("status")).to_contain_text("Incorrect API key")
    assert "SmolLM2" not in locked.content()
    unlock(locked)
    expect(locked.locator("#about")).to_contain_text(SMALL)
    locked.reload()
    expect(locked.locator("#charts .card")).to_have_count(sum(map(len, SECTIONS.values())))


def test_tokens_are_coloured_by_proposer_and_a_click_draws_their_tree(locked, server):
    page, prompt = locked, (MARKUP * 4).rstrip()
    unlock(page)
    generate(page, prompt, 24)
    expect(page.locator("#shares")).to_contain_text("24 tokens")
    expected = server.complete(prompt, max_tokens=24, temperature=0)
    assert page.locator("#answer").text_content() == expected.choices[0].text
    assert "<b>" in expected.choices[0].text and page.locator("#answer b, #answer img, #tree b").count() == 0

    drafted, own = page.locator("#answer .lookup").first, page.locator("#answer .target").first
    colours = {token.evaluate("span => getComputedStyle(span).backgroundColor") for token in (drafted, own)}
    assert len(colours) == 2
    drafted.click()
    _root, *kept = page.locator("#tree g.kept text").all_text_contents()
    assert kept == [text.strip() for text in page.locator("#answer .chosen").all_text_contents()]

    by_source = page.locator("#charts .card", has_text="Acceptance by source")
    expect(by_source.locator(".legend")).to_contain_text("lookup")
    expect(by_source.locator("path")).to_have_count(1)


def test_a_refused_prompt_shows_the_servers_reason(locked):
    unlock(locked)
    generate(locked, "word " * 9000, 1)
    expect(locked.get_by_role("alert")).to_contain_text("maximum context length")
