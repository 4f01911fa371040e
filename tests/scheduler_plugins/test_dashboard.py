"""The pool page and the Prometheus metrics, on Dask's own HTTP port."""

import html
import re
import shutil
import subprocess
import urllib.error
import urllib.request

import dask
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpugrid.scheduler_plugins.dask_compat import patches
from gpugrid.scheduler_plugins.history.totals import StateSpan
from gpugrid.scheduler_plugins.status.page import WIDTH, timeline
from tests.pool import DEADLINE_S, wait_for
from tests.scheduler_plugins.lab import Lab, starts, where

HOSTILE = '<img src=x onerror="document.title=1"></td>'


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """One machine at work, one idle, and one that its owner has taken back."""
    with Lab(tmp_path_factory.mktemp("lab"), dashboard=True) as lab:
        lab.lend("working", 4)
        lab.lend("idle", 2)
        taken = lab.lend(HOSTILE)
        taken.reasons = (f"{HOSTILE} uses the GPU",)
        taken.report(taken.vanish(), "evicted", latency_s=0.125)
        client = lab.client()
        with dask.annotate(gpugrid={"user": "ada", "kind": "fft", "work": 1000}):
            client.submit(where).result()
        with dask.annotate(gpugrid={"user": "ada", "require": "name == 'working'"}):
            _running = client.submit(where, 1, "never")
        wait_for(lambda: len(starts) == 2)
        yield "http://{}:{}".format(*patches.http_address(lab.scheduler))


def get(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=DEADLINE_S) as response:
        return response.read().decode()


def states_in_timeline(page):
    return set(re.findall(r"<title>(idle|working|busy)</title>", page))


def test_the_page_shows_each_state_with_names_as_text(url):
    wait_for(lambda: len(states_in_timeline(get(f"{url}/pool?last=10s"))) == 3)
    page = get(f"{url}/pool")
    assert "1 idle, 1 working, 1 busy; tasks: 1 running, 0 waiting" in page
    assert "script of ada" in page
    assert "<img src=x" not in page
    assert f"{HOSTILE} uses the GPU" in html.unescape(page)
    with pytest.raises(urllib.error.HTTPError, match="like 10min"):
        get(f"{url}/pool?last=soon")


def test_a_browser_refreshes_the_page_and_runs_nothing_from_a_name(url, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    wait_for(lambda: len(states_in_timeline(get(f"{url}/pool?last=10s"))) == 3)
    options = "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}"
    offline = "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    after_refreshes = "--virtual-time-budget=5000", "--dump-dom", f"{url}/pool?last=10s"
    command = [browser, *options, *offline, "--disable-background-networking", *after_refreshes]
    page = subprocess.run(command, capture_output=True, text=True, timeout=150).stdout
    assert "<title>gpugrid pool</title>" in page
    assert '<p id="stale" hidden' in page
    assert "&lt;img src=x" in page
    assert states_in_timeline(page) == {"idle", "working", "busy"}


def test_dasks_own_pages_link_to_ours(url):
    pytest.importorskip("bokeh")
    assert '<a href="pool">' in get(f"{url}/workers")


def test_metrics_are_on_dasks_own_endpoint(url):
    families = text_string_to_metric_families(get(f"{url}/metrics"))
    values = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}
    assert any(name.startswith("dask_scheduler_") for name, *_ in values)
    assert values["gpugrid_device_state", HOSTILE, "busy"] == 1
    assert values["gpugrid_device_state", HOSTILE, "idle"] == 0
    assert values["gpugrid_device_score", "working"] == 4
    assert values["gpugrid_input_bytes_total", "ada", "working"] == 1000
    assert values["gpugrid_worker_exits_total", HOSTILE, "evicted"] == 1
    assert values["gpugrid_eviction_latency_seconds", HOSTILE] == 0.125


def test_a_long_history_makes_no_more_bars_than_the_timeline_is_wide():
    spans = [StateSpan("desk", ("idle", "busy")[at % 2], at, at + 1) for at in range(20_000)]
    bars = timeline(spans, 0, 20_000)["desk"]
    assert len(bars) <= WIDTH
    assert sum(right - left for _, left, right in bars) == WIDTH
