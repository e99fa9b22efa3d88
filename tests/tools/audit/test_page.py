"""The HTML report, as a parser and as a browser see it."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from benchmarks.audit_log import simulate_load
from tests.audit_logs import FROZEN, end, read, run_audit, start, summary_of, write_log

HOSTILE = "</svg></title>\"'><img src=x onerror=a()>{{7*7}}[red]\x1b[2J\x9b\u202e\udc80"
SPELLED_OUT = r"<img src=x onerror=a()>{{7*7}}[red]\x1b[2J\x9b\u202e\udc80"

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ("quic", "background-networking", "component-update", "sync", "gpu")

# Runs in the browser, and leaves its result where --dump-dom shows it.
MEASURE = """<script>onload = () => {
const box = element => element.getBoundingClientRect();
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const labels = all("svg text");
document.body.textContent = JSON.stringify({
  scrolls_sideways: [document.documentElement, ...all(".scroll")].some(
    each => each.scrollWidth > each.clientWidth),
  colliding: labels.filter(a => labels.some(b => a != b && meet(box(a), box(b)))).length,
  smallest_label: Math.min(...labels.map(each => box(each).height)),
  thinnest_box: Math.min(...all("figure g rect").map(each => box(each).height)),
  fetched: performance.getEntriesByType("resource").length,
});
}</script>"""


class Page(HTMLParser):
    def __init__(self, log, directory):
        super().__init__()
        self.elements, self.text = [], ""
        self.terminal = run_audit(log, "--html", directory / "report.html").stdout
        self.source = (directory / "report.html").read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def places_of(self, style):
        """Of the chart's boxes, in units of their size."""
        return [
            (
                round(float(box["x"]) / float(box["width"])),
                round(float(box["y"]) / float(box["height"])),
            )
            for _, box in self.elements
            if "fill-opacity" in box and style in box["class"].split()
        ]


def log_with_text(directory, text):
    texts = dict.fromkeys(("operation", "checkpoint", "user", "host"), text)
    item = read(1, 5, text, key=text, cast=text)
    write_log(directory, 0, [start(**texts), *item, end(text, {text: 1}, retries=1)], text)
    return write_log(directory, 1, [start(**texts), end("failed", error=text)], text)


def test_markup_and_escapes_stay_text(tmp_path):
    plain = Page(log_with_text(tmp_path / "plain", "x" * len(HOSTILE)), tmp_path)
    log = log_with_text(tmp_path / "<img src=y>\x1b[2J", HOSTILE)
    page = Page(log, tmp_path)
    assert [(tag, list(attributes)) for tag, attributes in page.elements] == [
        (tag, list(attributes)) for tag, attributes in plain.elements
    ]
    for shown in (page.text, page.terminal):
        assert SPELLED_OUT in shown
        assert shown.replace("\n", "").isprintable()
    assert summary_of(log)["operations"][0]["user"] == HOSTILE


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    page = Page(FROZEN, tmp_path)
    links = {each.get("href") or each.get("src") for _, each in page.elements} - {None}
    assert links == {f"#{each['id']}" for _, each in page.elements if "id" in each}
    assert not re.search(r"<script|url\(|@import", page.source)


def test_one_foreign_read_among_1024_ranks_shows_beside_the_diagonal(tmp_path):
    simulate_load(tmp_path / "log", 1024, 2)
    page = Page(tmp_path / "log", tmp_path)
    assert page.places_of("own") == [(cell, cell) for cell in range(64)]
    assert page.places_of("foreign") == [(0, 1021 // 16)]
    assert "rank 1021 on node-127: read 9 s" in page.text


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs chromium")
@pytest.mark.parametrize("ranks", [2, 1024])
def test_a_browser_lays_the_page_out_legibly(tmp_path, ranks):
    simulate_load(tmp_path / "log", ranks, 2)
    source = Page(tmp_path / "log", tmp_path).source
    # The page's policy forbids scripts, and does not reach one that comes before it.
    (tmp_path / "measured.html").write_text(source.replace("<head>", f"<head>{MEASURE}"))
    command = [BROWSER, "--headless", "--no-first-run", *(f"--disable-{each}" for each in OFFLINE)]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1280,900", "--dump-dom"]
    dom = subprocess.run(
        [*command, (tmp_path / "measured.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    ).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    assert (seen["scrolls_sideways"], seen["colliding"], seen["fetched"]) == (False, 0, 0)
    assert seen["smallest_label"] >= 11
    assert seen["thinnest_box"] >= 3
