"""The built-in page in a real Chromium, against a real server that has an API key."""

import re
import shlex
import shutil
import signal
import socket
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from draftwood.server.telemetry.dashboard.charts import SECTIONS
from tests.models import SMALL, tiny_model
from tests.server import faults
from tests.server.running import serve, wait_until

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
    for wrong in ("wrong", KEY.replace("-", "\N{EN DASH}")):
        unlock(locked, wrong)
        expect(locked.locator("#unlock").get_by_role("alert")).to_contain_text("Incorrect API key")
        locked.reload()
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
    locked.get_by_label("Prompt").fill("Shorter")
    expect(locked.locator("#error")).to_be_empty()


def test_the_page_follows_a_long_completion_and_labels_its_figures(locked):
    unlock(locked)
    generate(locked, "".join(f"{number}\n" for number in range(100, 130)), 90)
    expect(locked.locator("#shares")).to_contain_text("90 tokens")
    below, above = locked.locator("#answer").evaluate(
        "box => [box.scrollHeight - box.scrollTop - box.clientHeight, box.scrollTop]"
    )
    assert below < 2 < above
    expect(locked.locator("#charts .card", has_text="Throughput")).to_contain_text(re.compile(r"\(last \d+ s\)"))
    expect(locked.locator("#charts .card", has_text="KV pool")).to_contain_text("(now)")
    generate(locked, "word " * 9000, 1)
    expect(locked.locator("#tree-title")).to_have_text("A step's tree")


def test_the_root_and_the_docs_ask_for_the_key_and_link_to_each_other(locked, server):
    assert f"{server.url}/dashboard" in server.log()
    locked.goto(f"{server.url}/docs")
    unlock(locked)
    expect(locked.locator("#docs")).to_contain_text("POST /v1/chat/completions")
    locked.goto(server.url)
    expect(locked.get_by_role("status")).to_have_text("live")
    locked.get_by_role("link", name="API docs").click()
    expect(locked.locator("#docs")).to_contain_text("POST /v1/chat/completions")


def test_with_the_draft_off_the_speed_up_is_exactly_one(browser, tmp_path):
    with serve(tiny_model(tmp_path, max_position_embeddings=1024), "--draft", "off") as server:
        server.complete([[3 + number] * 1000 for number in range(4)], max_tokens=2, ignore_eos=True)
        assert server.metric("draftwood:estimated_speedup") == pytest.approx(1)
        page = browser.new_page()
        page.goto(server.url)
        expect(page.locator("#headlines .card", has_text="speed-up").locator("strong")).to_have_text(
            "1\N{MULTIPLICATION SIGN}"
        )
        page.close()


def test_the_page_shows_each_state_of_an_engine_that_is_killed_stopped_and_drained(browser, tmp_path):
    """Each state is held, by stopping a process, until the page has shown it."""

    def shows(state, problem):
        expect(page.get_by_role("status")).to_have_text(state)
        expect(page.locator("#banner")).to_contain_text(problem)
        expect(page.locator("#banner")).to_be_in_viewport()

    def stop_new_engine(old=None):
        def find():
            with suppress(StopIteration, psutil.Error):
                return (pid := server.engine_pid()) != old and psutil.Process(pid)

        (engine := wait_until(find)).suspend()
        return engine

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--port", port, "--draft", "lookup", "--tree-rows", 4, "--drain-timeout-s", 300]
    with serve(tiny_model(tmp_path), *flags, command=faults.command("failing_drafter"), wait=False) as server:
        engine, page = stop_new_engine(), browser.new_page()
        server.connect(f"http://127.0.0.1:{port}")
        page.goto(server.url)
        shows("loading", "The model is loading")
        engine.resume()
        expect(page.get_by_role("status")).to_have_text("live")
        expect(page.locator("#banner")).to_be_hidden()

        server.complete("a b " * 8, max_tokens=8, ignore_eos=True, cache_salt="fail")
        expect(page.get_by_label("Faults")).to_contain_text("The drafter lookup failed")
        assert server.metric("draftwood:dropped_drafters_total") == 1

        engine.kill()
        engine = stop_new_engine(engine.pid)
        shows("restarting", "The engine is down")
        engine.resume()
        expect(page.get_by_label("Faults")).to_contain_text("The engine died, and restarted")

        engine.suspend()
        with server.post_and_hold("/v1/completions", prompt="a", n=6):
            server.process.send_signal(signal.SIGSTOP)
            shows("offline", "The server is not responding")
            server.process.send_signal(signal.SIGCONT)
            shows("stalled", "The engine has finished no step")
            expect(page.locator("#charts .card", has_text="requests")).to_contain_text("waiting 6")
            assert server.metric("vllm:num_requests_waiting") == 6
            server.process.terminate()
            shows("draining", "takes no more")
        assert server.process.wait(60) == 0
        shows("offline", "The figures on this page are old")
        page.close()


def test_a_poor_draft_gets_advice_that_can_be_pasted(browser, tmp_path):
    model = tiny_model(tmp_path / "it's <b>mine")
    with serve(model) as server:

        def traffic():  # a random model at temperature 1 writes what nothing can guess
            server.complete("a", max_tokens=170, temperature=1, ignore_eos=True)
            return server.http.get("/dashboard/curves").json()["advice"]

        page = browser.new_page(viewport={"width": 400, "height": 800})
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("live")
        expect(page.get_by_label("Advice")).to_be_hidden()
        wait_until(traffic)
        commands = page.get_by_label("Advice").locator("pre")
        expect(commands).to_have_count(2)
        first = commands.first.text_content()
        assert shlex.split(first)[:4] == ["draftwood", "distill", model, "--out"]
        commands.first.click()
        with page.expect_response("**/dashboard/curves") as refresh:
            pass
        refresh.value.finished()
        assert page.evaluate("getSelection().toString().trim()") == first
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.close()
        for _ in range(6):
            traffic()
        assert server.log().count(first) == server.log().count("--quantize int8 would") == 1
