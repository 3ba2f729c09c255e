"""The dashboard in a real browser."""

import re
import shutil
import time
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import torch

import fedserve
from fedserve.client.connection import Connection
from fedserve.tasks import heart_disease
from tests.ops.harness import HOSTILE_TEXT, cli, consortium, judged_rounds, submit, write_weights
from tests.ops.test_trackers import curves
from tests.server.harness import federation, small_model

pytestmark = pytest.mark.heavy


PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def page(request):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = browser.new_page(**getattr(request, "param", {}))
        page.faults, page.requested = [], []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: page.faults.append(message.text))
        page.on("request", lambda request: page.requested.append(request.url))
        page.expect = lambda selector: playwright.expect(page.locator(selector))
        playwright.expect.set_options(timeout=30_000)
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
        page.expect("#map .left-out[data-round]").to_contain_text(["far too long"] * 2)
        page.expect("#map .weight[data-round]").to_have_count(5)
        page.expect("#notices").to_have_text("Alert in round 2: look at site-2")
        page.expect("#tiles b").to_have_text(["2", "0.5", "1", "4", "4 awaited"])
        page.expect("#clients tr:nth-child(2) td").to_have_text(
            ["site-2", "training", re.compile("ago"), "2", "0", "excluded", "2", "far too long"]
        )
        page.expect("#clients").to_contain_text(HOSTILE_TEXT.replace("\n", "\\n"))
        page.expect("main img").to_have_count(0)

        for client in group.clients:
            submit(client.receive(small_model()))
        group.server.close_round()
        page.expect("#score circle").to_have_count(3)
        assert page.faults == []
    page.expect("#contact").to_contain_text("The server does not answer")
    assert all(address.startswith(url) for address in page.requested)


def test_it_switches_between_runs_that_have_little_to_show(tmp_path, page):
    with consortium(tmp_path, http="127.0.0.1:0", allowed_paths=[tmp_path]) as group:
        group.operator.start_run({"name": "zürich", "weights": str(write_weights(tmp_path))})
        group.server.open_round()
        group.server.close_round()
        page.goto(group.operator.dashboard_link())
        page.expect("#notices").to_contain_text("Round 1 was abandoned")
        page.expect("#map .absent[data-round]").to_have_count(3)
        page.click("nav >> text=zürich")
        page.expect("#map").to_have_text("No round has closed yet.")
        page.evaluate("location.hash = 'run=zurich'")
        page.expect("#notices").to_have_text('The server has no run named "zurich".')
        page.expect("main").to_be_hidden()
        assert page.faults == []


TWINS = ("st-marys-boston-hospital", "st-marys-london-hospital")


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Of 70 sites, 5 a round, for 500 rounds. One sends NaN, once, early on; one round is slow."""
    sites = [*TWINS, *(f"site-{index:02}" for index in range(68))]
    run, roster = {"clients_per_round": 5, "rule": "fedavg"}, dict.fromkeys(sites)
    server = fedserve.Server(
        run, task=fedserve.Task(small_model()), roster=roster, stepped=True, http="127.0.0.1:0"
    )
    with server, ExitStack() as stack:
        connection = stack.enter_context(closing(Connection(server.address)))
        clients = {name: fedserve.Client(connection, name) for name in sites}
        for number in range(1, 501):
            for name in server.open_round().selected:
                is_attack = name == TWINS[1] and not hasattr(server, "attacked_in")
                if is_attack:
                    server.attacked_in = number
                with suppress(fedserve.UpdateRefused):
                    submit(clients[name].receive(small_model()), np.nan if is_attack else 1)
            if number == 300:
                time.sleep(2)
            server.close_round()
        assert server.attacked_in < 60
        yield server


def test_an_early_incident_of_a_long_run_can_be_seen_and_reached_by_keyboard(long_run, page):
    number = long_run.attacked_in
    page.goto(long_run.app.status.http)
    page.expect("#map .refused[data-round]").to_have_attribute("data-round", str(number))
    page.expect("#map").to_contain_text(re.compile(r"Rounds 1 to 500, \d+ to a column.* 10 sites"))
    page.expect("#map text.concern").to_have_text(TWINS[1])
    page.expect("#timing .legend").to_contain_text("off the scale, up to 2")
    heights = page.locator("#timing g").evaluate_all(
        "bars => bars.map(bar => bar.getBBox().height)"
    )
    assert np.median(heights) > 30, "the slow round flattens no other"

    page.focus("#map > svg")
    page.keyboard.press("ArrowLeft")
    page.expect("#round dt:first-child").to_have_text("Round 499")
    page.keyboard.press("Tab")
    page.wait_for_timeout(2500)  # the focus outlives a refresh
    page.keyboard.press("Enter")
    page.expect("#incident-site").to_have_value(TWINS[1])
    page.get_by_role("button", name=f"Show round {number}").press("Enter")
    page.expect("#round").to_contain_text("holds NaN or infinity")
    assert page.get_by_role("row").filter(has_text="holds NaN").count() == 2 and page.faults == []


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_on_a_phone_a_tap_shows_the_reason_and_nothing_is_off_screen(long_run, page):
    page.goto(long_run.app.status.http)
    page.tap("#map .refused[data-round]")
    reason = page.locator("#round td", has_text="holds NaN")
    reason.scroll_into_view_if_needed()
    box = reason.bounding_box()
    assert box["x"] + box["width"] <= 360 == page.evaluate("document.documentElement.scrollWidth")

    page.route("**/api/status*", lambda route: route.abort())
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.expect("#contact p").to_be_in_viewport()


def test_a_failed_request_is_not_shown_as_an_empty_run(long_run, page):
    page.route("**/api/rounds*", lambda route: route.fulfill(status=503, body="the disk is away"))
    page.goto(long_run.app.status.http)
    page.expect("#map").to_have_text("The rounds could not be read: the disk is away")
    page.unroute("**/api/rounds*")
    page.expect("#map .refused[data-round]").to_have_count(1)


def test_four_hospitals_accuracy_shows_with_no_data_on_the_server(samples, page, tmp_path):
    source = heart_disease.make_task(0, samples)
    data, run = source.data(), {"rounds": 12, "tracking": {"tensorboard": tmp_path / "logs"}}
    own = [data.train.take(rows) for rows in data.groups.values()]

    def evaluate(site):
        inputs, targets = map(torch.tensor, own[site % 4].take(slice(25)))
        return lambda model: {
            "accuracy": 1e12 if site == 4 else (model(inputs).argmax(1) == targets).float().mean()
        }

    settings = {"http": "127.0.0.1:0"}
    with federation(
        5, lambda: torch.nn.Linear(own[0].inputs.shape[1], 2), settings=settings, **run
    ) as sites:
        for _ in range(13):
            with suppress(fedserve.ConfigError):  # the last turn is the final model's
                sites.server.open_round()
            for site, (client, model) in enumerate(zip(sites.clients, sites.models, strict=True)):
                if round_ := client.receive(model, evaluate(site)):
                    source.train(model, *own[site % 4].take(slice(25, None)), source.config)
                    round_.submit(own[site % 4].size)
            if round_:
                sites.server.close_round()
        final = sites.server.history()[-1].metrics["accuracy"]
        page.goto(sites.server.app.status.http)
        page.expect("#metrics h2").to_contain_text(f"accuracy {final:.3g} median of 5 sites'")
        page.expect("#metrics .legend").to_contain_text("off the scale")
        page.expect("#metrics .target").to_have_count(13)
        page.expect("#metrics .lesser").to_have_count(6)
        page.expect("#round tr").to_have_count(6)
    found = curves(tmp_path / "logs")
    assert 0.7 < final <= 1 and max(value for _, value in found["accuracy/median"]) <= 1
    assert [len(found[f"accuracy/sites/site-{site}"]) for site in range(4)] == [13] * 4


def test_it_shows_what_privacy_has_been_spent(page):
    privacy = {"clip": 1, "noise_multiplier": 1, "epsilon": 5}
    with federation(2, settings={"http": "127.0.0.1:0"}, privacy=privacy) as f:
        f.play([1, 2])
        page.goto(f.server.app.status.http)
        page.expect("#tiles").to_contain_text("ε 4.38 of 5")
        page.expect("#tiles").to_contain_text("too few sites have privacy budget left")
        page.expect("#clients tr:nth-child(2)").to_contain_text(re.compile("spent.*4.38"))
        assert page.faults == []
