"""Batteries, staying awake, and what a returning owner is told."""

import asyncio
import contextlib
import shutil
import sys
import time

import psutil
import pytest

from gpugrid.bench.evict.keyboard import Keyboard
from gpugrid.config import Settings
from gpugrid.config.lending import Lend
from gpugrid.platform import power
from gpugrid.platform.linux.desktop import Desktop
from gpugrid.workers.agent.work_log import should_stay_awake
from gpugrid.workers.control.client import ask, pause
from gpugrid.workers.control.messages import Check
from gpugrid.workers.idle.policy import Verdict
from gpugrid.workers.sensors.host import HostSensor
from gpugrid.workers.sensors.session import notify
from tests.pool import Pool, Process, wait_for
from tests.workers.conftest import PATIENT, agent_running, worker_pid
from tests.workers.desktop import Service, running, session

MOUSE = {"type": "Battery", "scope": "Device", "status": "Discharging"}
BATTERY = {"type": "Battery", "status": "Discharging"}
UPOWERD = "/usr/libexec/upowerd"
# A UPS on USB, as udev lists it. UPower's own tests stand in for its HID reports in this way.
UPS = """P: /devices/usb/hiddev0
E: SUBSYSTEM=usbmisc
E: DEVNAME=/dev/null
E: UPOWER_VENDOR=APC
E: UPOWER_BATTERY_TYPE=ups
E: UPOWER_FAKE_DEVICE=1
E: UPOWER_FAKE_HID_CHARGING=0
E: UPOWER_FAKE_HID_PERCENTAGE=70
"""
# A terminal that another test opens would count as the owner.
NO_TERMINALS = """
from gpugrid.workers.sensors.terminals import Terminals
Terminals.last_used = lambda *_: None
"""


@pytest.mark.parametrize(
    ("supplies", "expected"),
    [
        ([], False),
        ([MOUSE], False),
        ([BATTERY, {"type": "Mains", "online": "0"}], True),
        ([BATTERY, {"type": "USB", "online": "1"}], False),
        ([BATTERY, {"type": "USB", "online": "1", "scope": "Device"}], True),
        ([{"type": "UPS", "status": "Discharging"}], True),
    ],
)
def test_only_the_machines_own_battery_counts(tmp_path, supplies, expected):
    for number, supply in enumerate(supplies):
        (folder := tmp_path / str(number)).mkdir()
        for name, value in supply.items():
            (folder / name).write_text(f"{value}\n")
    assert power.on_battery(tmp_path) == expected


@pytest.mark.skipif(
    not (shutil.which(UPOWERD) and shutil.which("umockdev-run")), reason="no UPower"
)
def test_a_ups_that_only_upower_sees_counts_even_while_upower_hangs(bus, tmp_path, monkeypatch):
    assert not power.on_battery(tmp_path)
    (devices := tmp_path / "ups.umockdev").write_text(UPS)
    command = "env", f"UPOWER_HISTORY_DIR={tmp_path}", "umockdev-run", "-d", devices, UPOWERD
    monkeypatch.setattr("gpugrid.workers.sensors.host._POWER_INTERVAL_S", 0)
    with running(*command) as umockdev:
        sensor = HostSensor([], ())
        wait_for(lambda: sensor.sample().on_battery, "UPower to find the UPS")
        monkeypatch.setattr("gpugrid.platform.linux.bus.TIMEOUT_S", 0.1)
        [upower] = psutil.Process(umockdev.pid).children()
        upower.suspend()
        try:
            assert sensor.sample().on_battery
        finally:
            upower.resume()


@contextlib.contextmanager
def watched(desk, folder):
    """Yields a keyboard that the agent's input service reads."""
    service = sys.executable, "-m", "gpugrid.bench.evict.keyboard", folder, desk.state
    with contextlib.closing(Keyboard(folder)) as keyboard, running(*service):
        yield keyboard


def test_a_task_keeps_it_awake_until_the_owner_returns_who_is_told_once(
    pool, agent, bus, logind, tmp_path
):
    logind.change(sessions=[session(locked=True)])
    env = agent_running(tmp_path, PATIENT, NO_TERMINALS)
    desk = agent(pool, env=env, idle={"presence": "auto", "after": "1s"})
    mutter = Service(bus, "org.gnome.Mutter.IdleMonitor")
    helper = Process(tmp_path / "helper.log", "sense", "session", "--state", desk.state)
    screen = Service(bus, "org.freedesktop.Notifications", Notify=("u", 1))
    with helper, mutter, screen, watched(desk, tmp_path / "input") as keyboard:
        wait_for(lambda: len(mutter.calls) > 1, "the helper's first report")  # its arrival evicts
        wait_for(lambda: keyboard.press() or "event0" in str(desk.findings()["reasons"]))
        worker_pid(pool, desk)
        assert not logind.holds("block")
        client = pool.client()
        client.gather(client.map(abs, range(3)))
        task = client.submit(time.sleep, 600)
        client.run(asyncio.sleep, 1.1)  # the worker's next report comes first, on the same loop
        wait_for(lambda: logind.holds("block"))
        wait_for(lambda: keyboard.press() or not logind.holds("block"))
        task.cancel()
        wait_for(lambda: keyboard.press() or "worker evicted" in desk.log())
        wait_for(lambda: keyboard.press() or not desk.findings()["idle"])
        assert not screen.calls  # the screen is still locked
        logind.change(sessions=[session()])
        wait_for(lambda: keyboard.press() or screen.calls)
        wait_for(lambda: keyboard.press() or not desk.findings()["idle"])
    ((_, _, _, _, title, text, *_),) = screen.calls
    assert title == "While you were away"
    assert text.startswith("Your computer worked") and "finished 3 tasks" in text


def test_always_holds_without_work_but_not_on_battery_or_in_a_pause(agent, bus, logind):
    desk = agent(lend={"stay_awake": "always"})
    wait_for(lambda: logind.holds("block"))
    with Service(bus, "org.freedesktop.UPower", Get=("v", ("b", True))):
        desk.objects("on battery")
        wait_for(lambda: not logind.holds("block"))  # the bus may still have a copy of the lock
    wait_for(lambda: logind.holds("block"))
    pause(desk.state, None)
    wait_for(lambda: not logind.holds("block"))


def test_it_lets_go_while_the_owner_could_be_there_unseen(agent, logind):
    logind.change(sessions=[session(locked=True)])
    desk = agent(idle={"presence": "auto", "after": "1s"}, lend={"stay_awake": "always"})
    wait_for(lambda: logind.holds("block"))
    logind.change(sessions=[session()])
    desk.objects("cannot see the keyboard")
    wait_for(lambda: not logind.holds("block"))


@pytest.mark.parametrize(
    ("mode", "expected"), [("always", "yy"), ("working", "ny"), ("never", "nn")]
)
def test_the_setting_decides_without_work_and_with_it(mode, expected):
    settings = Settings(lend=Lend(stay_awake=mode))
    found = [should_stay_awake(settings, Verdict(), working) for working in (False, True)]
    assert found == [letter == "y" for letter in expected]


def test_a_refused_lock_is_reported_with_its_fix(agent, logind):
    logind.methods = {"Inhibit": "deny"}
    (desk := agent(lend={"stay_awake": "always"})).wait_for_log("keep this machine awake")
    assert "gpugrid install" in ask(desk.state, Check()).sleep


def test_an_owner_can_turn_the_notice_off(bus, monkeypatch):
    with Service(bus, "org.freedesktop.Notifications", Notify=("u", 1)) as screen:
        notify(Desktop(), "one")
        monkeypatch.setenv("GPUGRID_LEND_NOTIFY", "false")
        notify(Desktop(), "two")
    assert [call[5] for call in screen.calls] == ["one"]


def test_the_head_stays_awake(logind, tmp_path):
    with Pool(tmp_path):
        wait_for(lambda: logind.holds("block"))
    wait_for(lambda: not logind.holds("block"))
