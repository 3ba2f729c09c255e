"""The dashboard in a real browser."""

import shutil

import pytest

from tests.ops.harness import HOSTILE_TEXT, cli, consortium, judged_rounds, submit, write_weights
from tests.server.harness import small_model

pytestmark = pytest.mark.heavy


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page()
        page.faults, page.requested = [], []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: page.faults.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        page.expect = lambda selector: playwright.expect(page.locator(selector))
        playwright.expect.set_options(timeout=60_000)
        yield page
        browser.close()


def test_it_explains_a_run_follows_it_live_and_shows_a_clients_words_as_text(tmp_path, page):
    with judged_rounds(tmp_path, http="127.0.0.1:0") as group:
        page.goto(url := group.server.app.status.http)
        page.expect("#notices").to_contain_text('Run "fedserve dashboard"')
        assert "site-" not in page.content()
        page.faults.clear()
        page.goto(cli("dashboard", group.state_dir).strip())
        page.expect("#score circle").to_have_count(2)
        assert "pass" not in page.url
        page.reload()
        page.expect("#score circle").to_have_count(2)
        page.expect("#timing g").to_have_count(2)
        page.expect("#map .rule").to_contain_text(["round 1: judge", "round 2: judge"])
        page.expect("#map .left-out").to_contain_text(["far too long"] * 2)
        page.expect("#map .weight").to_have_count(5)
        page.expect("#notices").to_have_text("Alert in round 2: look at site-2")
        page.expect("#tiles b").to_have_text(["2", "0.5", "1", "4", "4 awaited"])
        page.expect("#clients tr:nth-child(2) td").to_have_text(
            ["site-2", "2", "0.000", "excluded", "far too long"]
        )
        page.expect("#clients").to_contain_text(HOSTILE_TEXT.replace("\n", "\\n"))
        page.expect("main img").to_have_count(0)

        for client in group.clients:
            submit(client.receive(small_model()))
        group.server.close_round()
        page.expect("#score circle").to_have_count(3)
        assert page.faults == []
    page.expect("#notices").to_contain_text("The server does not answer")
    assert all(address.startswith(url) for address in page.requested)


def test_it_switches_between_runs_that_have_little_to_show(tmp_path, page):
    with consortium(tmp_path, http="127.0.0.1:0", allowed_paths=[tmp_path]) as group:
        group.operator.start_run({"name": "zürich", "weights": str(write_weights(tmp_path))})
        group.server.open_round()
        group.server.close_round()
        page.goto(group.operator.dashboard_link())
        page.expect("#notices").to_contain_text("Round 1 was abandoned")
        page.expect("#map .absent").to_have_count(3)
        page.click("nav >> text=zürich")
        page.expect("#map").to_have_text("No round has closed yet.")
        assert page.faults == []
