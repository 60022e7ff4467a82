"""The page, in Chromium. With MARCOT_PICTURE set, the first test saves the picture that the docs show."""

import os
import re
import shutil

import pytest
from conftest import BUSYBOX, PATIENCE
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=PATIENCE * 200)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "the tests need chromium"
    quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet, timeout=PATIENCE * 1000)


@pytest.fixture
def page(browser, server, home):
    """It must load nothing from elsewhere, and throw nothing."""
    page, faults = browser.new_page(viewport={"width": 1180, "height": 600}), []
    page.set_default_timeout(PATIENCE * 200)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("request", lambda it: it.url.startswith(server.url) or faults.append(it.url))
    yield page
    page.close()
    home.clear()
    assert faults == []


def sh(home, sandbox, script):
    return home.run("exec", sandbox, "--", "sh", "-c", script, check=False).stdout


def row(page, text):
    return page.locator("#history a", has_text=text)


def test_a_history_is_read_undone_and_forked(page, server, home):
    home.run("create", "--name", "agent", "-w", "/app", "--allow", "registry.example", BUSYBOX)
    sh(home, "agent", r"printf 'name = demo\nworkers = 2\ndebug = true\n' > app.conf")
    sh(home, "agent", "mkdir data && seq 1000 > data/rows")
    home.run("tag", "seeded", "agent")
    home.run("fork", "agent", "--name", "trial")
    sh(home, "trial", "sort -r data/rows > data/sorted")
    sh(home, "agent", "rm -r data")
    page.goto(f"{server.url}/#token={server.token}")
    expect(page.locator("#sandboxes a")).to_have_text([re.compile("agent"), re.compile("trial")])
    assert server.token not in page.url
    expect(page.locator("#changes")).to_contain_text("R /app/data/rows")

    page.click("#undo")
    expect(page.locator("#status")).to_have_text("Took back: rm -r data")
    expect(row(page, "seq 1000").locator(".head")).to_have_text("agent")
    assert sh(home, "agent", "wc -l < data/rows") == "1000\n"
    sh(home, "agent", "sed -i s/2/8/ app.conf; grep work app.conf; wget -q stats.example")
    expect(page.locator("#command")).to_contain_text("sed -i")
    expect(page.locator("#output")).to_contain_text("workers = 8")
    expect(page.locator("#changes pre .removed")).to_have_text("-workers = 2\n")
    expect(page.locator("#requests")).to_contain_text(re.compile("denied.*stats.example"))
    lanes = page.locator("#history circle").evaluate_all("all => all.map(it => it.cx.baseVal.value)")
    assert (len(lanes), len(set(lanes))) == (7, 3)
    if picture := os.environ.get("MARCOT_PICTURE"):
        page.click("#status")
        page.screenshot(path=picture)

    row(page, "rm -r data").click()
    expect(page.locator("#command")).to_have_text("rm -r data")
    page.click("#fork")
    expect(page.locator("#name")).not_to_have_text("agent")
    assert sh(home, page.inner_text("#name"), "ls") == "app.conf\n"


def test_guest_text_stays_text(page, server, home):
    text = "<img src=x onerror=alert(1)><script>alert(2)\x1b[2J\u202e"
    home.run("create", "--name", "box", BUSYBOX)
    home.run("exec", "box", "--", "sh", "-c", 'echo "$0" | tee "/$0"', text)
    page.goto(f"{server.url}/#token={server.token}")
    shown = text.replace("\x1b", r"\x1b").replace("\u202e", r"\u{202e}")
    for part in ["#history", "#command", "#output", "#changes summary", "#changes pre"]:
        expect(page.locator(part)).to_contain_text(shown)
    page.click("#undo")
    expect(page.locator("#status")).to_contain_text(shown)
    assert page.locator("body img, body script").count() == 0


def test_it_asks_for_the_token_and_shows_errors(page, server, home):
    page.goto(server.url)
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    expect(page.locator("#status")).to_contain_text("the token is wrong")
    page.fill("#token", server.token)
    page.press("#token", "Enter")
    expect(page.locator("#sandboxes")).to_have_text("No sandboxes yet.")
    home.run("create", "--name", "box", BUSYBOX)
    page.click("#undo")
    expect(page.locator("#status.error")).to_contain_text(
        server.call("undo", sandbox="box")["error"]["message"]
    )
