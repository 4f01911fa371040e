"""A lab that has used the first release upgrades by the manual, in the machine of prove.sh."""

import json
from pathlib import Path

import numpy as np
from proof import AGENT, SETTINGS, connect_the_lab, expect, make_a_pool, prove, sh, until

KEPT = "/etc/gpugrid/config.{toml,*.pem} /var/lib/{gpugrid/*.{toml,pem,key},gpugrid-agent/*.json}"
ALICE = "runuser -u alice -- env -C /home/alice"


def status():
    return sh("gpugrid status --json", check=False)


def kept_files():
    return sh(f"bash -c 'sha256sum {KEPT}'")


def work_done():
    """Alice's tasks in the history."""
    users = json.loads(sh("gpugrid report --json"))["users"]
    return sum(each["tasks"] for each in users if each["name"] == "alice")


def run_a_job(when):
    samples = np.random.default_rng(0).standard_normal((4096, 64)).astype(np.complex64)
    np.save("/home/alice/in.npy", samples)
    command = "submit fft in.npy --size 64 -o out.npy --force --json --require '\"east\" in labels'"
    summary = json.loads(sh(f"{ALICE} gpugrid {command}"))
    right = np.allclose(np.load("/home/alice/out.npy"), np.fft.fft(samples), atol=1e-3)
    expect(
        f"alice's job runs on the desktop {when}", right and list(summary["workers"]) == ["desk"]
    )


def use_the_first_release():
    sh("useradd -m alice")
    make_a_pool("/opt/gpugrid/bin/gpugrid", SETTINGS + '[lend]\nlabels = ["east"]\n')
    sh(f"gpugrid invite alice -o - | {ALICE} gpugrid join -")
    expect("the first release is installed", "stay_awake" not in sh("cat /etc/gpugrid/*.sample.*"))
    until("it is lent", lambda: '"idle"' in status())
    run_a_job("before the upgrade")
    until("and is in the history", work_done)
    sh(f"{ALICE} gpugrid pause 5h")


def upgrade():
    files, tasks = kept_files(), work_done()
    sh("cd /opt/checkout; /opt/gpugrid/bin/pip install --no-index --find-links /wheels .")
    sh("gpugrid install --head; gpugrid install")
    expect("the new release is installed", "stay_awake" in sh("cat /etc/gpugrid/*.sample.*"))
    until("the pause carries over", lambda: "paused by the owner for" in status())
    expect("certificates, settings and calibration are as they were", kept_files() == files)
    expect("so is the history", work_done() == tasks)
    sh(f"{ALICE} gpugrid resume")
    run_a_job("after the upgrade, with her old certificate")
    until("and the history grows", lambda: work_done() > tasks)
    calibrations = sh(f"journalctl -b -o cat -u {AGENT}").count("desk: calibrated")
    expect("the device was not measured again", calibrations == 1)


def make_way_for_the_first_day():
    sh("gpugrid uninstall; rm -r /etc/gpugrid /var/lib/gpugrid /root/*.invite; userdel -r alice")


if __name__ == "__main__":
    Path("/opt/upgraded").touch()
    connect_the_lab()
    prove(use_the_first_release, (upgrade, make_way_for_the_first_day))
