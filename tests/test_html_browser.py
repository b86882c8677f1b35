"""The report in a real Chromium, driven through its DevTools pipe."""

import json
import os
import select
import shutil
import subprocess

import pytest
from commands import write_table
from models import save_toy
from properties import write_threshold

import vere_spec

NAME = "<img src=x onerror=alert(1)>{{7*7}}&amp;\"'<script>" + "long" * 30
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --remote-debugging-pipe"
FACTS = """({
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    pictures: [...document.images].map(image => image.naturalWidth > 0),
    scripts: document.scripts.length,
    verdict: document.querySelector("h1").textContent,
    text: document.body.innerText,
})"""


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._session, self._calls, self.events = process, b"", {}, 0, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._calls:
            pass
        return reply["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def facts(self, width):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        return self.call("Runtime.evaluate", expression=FACTS, returnByValue=True)["result"]["value"]

    def requests(self):
        urls = (event["request"]["url"] for event in self.seen("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith("data:")]

    def complaints(self):
        return self.seen("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium is on PATH")
    flags = [*FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.mark.parametrize("kind", ["repair", "batch"])
def test_the_page_is_offline_quiet_and_fits(browser, tmp_path, kind):
    model, prop = save_toy(tmp_path / f"{NAME}.onnx"), write_threshold(tmp_path / f"{NAME}.vnnlib", 0.99)
    page = tmp_path / "page.html"
    options = {"decision": "none", "max_deviation": 10, "report": page}
    if kind == "repair":
        vere_spec.repair(model, prop, **options)
    else:
        vere_spec.batch(write_table(tmp_path, (model.name, prop.name)), tmp_path / "out", repair=True, **options)
    browser.open(page)
    for width in (1280, 360):
        facts = browser.facts(width)
        assert (facts["overflow"], facts["scripts"], facts["pictures"]) == (0, 0, [True] * 3)
        assert facts["verdict"] in ("repaired", "holds") and f"{NAME}.vnnlib" in facts["text"]
    assert browser.requests() == [page.as_uri()] and not browser.complaints()


def test_the_browser_notices_a_bad_page(browser, tmp_path):
    (tmp_path / "bad.html").write_text('<img src="gone.png"><h1 style="width: 2000px">x</h1>')
    browser.open(tmp_path / "bad.html")
    facts = browser.facts(1280)
    assert facts["overflow"] > 0 and facts["pictures"] == [False]
    assert len(browser.requests()) == 2 and browser.complaints()
