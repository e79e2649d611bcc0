"""The dashboard in a real browser."""

import pytest
from playwright.async_api import async_playwright, expect

from gateway.telemetry import families as m
from tests.gateway.harness import pool, tenants
from tests.gateway.telemetry.support import Story, program, sum_up
from tests.gateway.waiting import PATIENCE, until

MARKUP = "<img src=x><b id=made>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
async def page():
    """Its clock can be moved on, and it must not have logged an error."""
    chromium, errors = program("chromium"), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page = await browser.new_page(
            viewport={"width": 1920, "height": 1080},
            http_credentials={"username": "anyone", "password": "token"},
        )
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "net::ERR" in line.text or errors.append(line.text))
        await page.clock.install()
        yield page
        await browser.close()
    assert errors == []


async def test_it_shows_the_past_at_once_follows_the_present_and_admits_silence(
    page, gateway, engine
):
    gw = await gateway(
        pools={MARKUP: pool(engine, max_concurrency=1)},
        tenants={MARKUP: {"keys": ["k"]}},
        admin={"token": "token"},
    )
    history = gw.server.observer.history = Story().then(200, calls=19).history
    history.record = lambda samples, now: None
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    response = await page.goto(gw.admin_url)
    assert "default-src 'self'" in response.headers["content-security-policy"]

    def tile(label):
        return page.locator("#tiles div", has_text=label).locator("strong")

    await expect(page.locator("#verdict")).to_have_text("Healthy")
    await expect(tile("Goodput")).to_have_text("10/s")
    outline = await page.locator("#traffic polygon.good").get_attribute("points")
    assert len(outline.split()) == 2 * 100
    await expect(page.locator("#tenants .name")).to_have_text(MARKUP)
    await expect(page.locator("#pools h2 .name")).to_have_text(MARKUP)

    engine.hold_at, engine.kv = 0, 0.5
    gw.core.policy_error = MARKUP
    for prompt in "abc":
        gw.chat(prompt, key="k")
    await gw.shows(queued=2)
    await until(lambda: gw.metric("replica_kv_usage"))
    await page.clock.fast_forward(2000)
    await expect(tile("Queued")).to_have_text("2")
    await expect(page.locator(".replica")).to_contain_text("KV 50% · 1 call")
    await expect(page.locator("#findings")).to_contain_text(f"not in force{MARKUP}The last good")
    assert await page.locator("#made, main img").count() == 0
    assert all(url.startswith(gw.admin_url) for url in fetched)

    engine.release()
    await gw.stop()
    await page.clock.fast_forward(2000)
    await expect(page.locator("#verdict")).to_contain_text("No answer since")


async def test_trouble_is_on_the_screen_among_1000_tenants_and_100_replicas(page, gateway, engine):
    replicas = [f"{engine.url}/{number}" for number in range(100)]
    engine.pages["/77/health"] = 503
    gw = await gateway(
        pool(*replicas), tenants=tenants(**{f"t{n}": {"slo": {"ttft": "1s"}} for n in range(1000)})
    )
    delivered = gw.core.tally.samples[m.DELIVERED]
    delivered.update({(f"t{number}", "m", "met"): 100 for number in range(1000)})
    delivered.update({("t777", "m", "met"): 5, ("t777", "m", "missed"): 15})
    await until(lambda: gw.metric("replica_info", state="down"))
    sum_up(gw)
    await page.goto(gw.admin_url)

    await expect(page.locator("#findings")).to_contain_text("t777: 25% on time, against 100%")
    await expect(page.locator("#tenants .name").first).to_have_text("t777")
    await expect(page.locator("#more")).to_have_text("and 990 more")
    await expect(page.locator(".replica")).to_have_count(100)
    await expect(page.locator(".replica").first).to_contain_text("/77down")
    size = await page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert size == [1920, 1080]
    await page.locator("#filter").fill("T123")
    await expect(page.locator("#tenants .name")).to_have_text(["t123"])
