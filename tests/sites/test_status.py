import json
import re
import shutil

import pytest

from tests.support.browser import browser_page
from tests.support.jobs import Running, highball, wait_until
from tests.support.sites import Run

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def run(job):
    run = Run(job, "--total-steps", 10**5)
    run.start_host()
    run.join(HOSTILE, pace=0.03)
    run.wait_for_work(HOSTILE)
    return run


def test_the_status_as_text_and_as_json(run):
    assert "From the next sync on: --sync-steps" in run.host.output()
    status = json.loads(highball("status", run.invite_file, "--json").ok().stdout)
    (site,) = status["sites"]
    assert 0 < status["step"] < status["total_steps"] == 10**5 and status["loss"] > 0
    assert (site["name"], site["state"], site["tokens"]) == (HOSTILE, "training", status["tokens"])
    assert site["tokens_per_s"] > 0 and site["up_mbit"] > 0 and 0 <= site["waiting_share"] <= 1
    text = highball("status", env={"HIGHBALL_INVITE": run.invite}).ok().stdout
    assert "of 100,000" in text and " left" in text and re.search(rf"{re.escape(HOSTILE)} +training .* 100%", text)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_live_page_in_a_browser(run):
    from playwright.sync_api import expect

    server = Running("status", run.invite, "--serve", 0)
    wait_until(lambda: "http://" in server.output())
    url = server.output().split()[-1]
    with browser_page() as (page, requests):
        errors = []
        page.on("pageerror", errors.append)
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(url)
        expect(page.locator(".name")).to_have_text(HOSTILE)
        expect(page.locator(".share")).to_have_text("100%")
        expect(page.locator("#step")).not_to_have_text(page.inner_text("#step"), timeout=20_000)
        run.join("W" * 64, pace=0.03)
        expect(page.locator(".state")).to_have_text(["training", "training"], timeout=60_000)
        assert page.locator("#curve").bounding_box()["width"] > 200 and not page.locator("img").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.request.get(url, headers={"Host": "rebound.example"}).status == 403
        run.host.kill()
        expect(page.locator("#notice")).to_contain_text("the host", timeout=30_000)
        assert all(request.startswith(url) for request in requests) and not errors
        assert run.invite[-32:] not in page.content() + page.request.get(f"{url}status.json").text()


def test_the_demo():
    result = highball("demo", "--sites", "--total-steps", 30, "--warmup-steps", 2).ok()
    first, last = map(float, re.search(r"Loss: (\S+) at the start, (\S+) on", result.stdout).groups())
    assert last < first and "attic has joined" in result.stdout and "kitchen has joined" in result.stdout
