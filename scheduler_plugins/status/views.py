"""The pool in plain data, for `status`, `why` and our client."""

from collections import Counter
from typing import Any

from gpugrid.scheduler_plugins.admission.leases import Device
from gpugrid.scheduler_plugins.placement.matching import Needs, objections, score
from gpugrid.scheduler_plugins.state import Pool

_MAX_EXPLAINED = 20


def status(pool: Pool, now: float) -> dict[str, Any]:
    devices = sorted(pool.roster, key=lambda device: (device.machine, device.report.index))
    return {
        "devices": [_device(pool, device, now) for device in devices],
        "running": sum(len(worker.held) for worker in pool.workers.values()),
        "waiting": sum(map(len, pool.dispatcher.queues.lines.values())),
    }


def why(pool: Pool, job: str | None, now: float) -> dict[str, Any]:
    """Why the waiting tasks of `job`, or of all jobs, wait."""
    waiting: Counter[Needs] = Counter()
    for needs, line in pool.dispatcher.queues.lines.items():
        if job in (None, needs.job):
            waiting[needs._replace(alone=False, tries=None)] += len(line)
    if job is not None and not waiting:
        waiting[_needs(pool, job)] = 0
    jobs = [_explain(pool, *entry, now) for entry in waiting.most_common(_MAX_EXPLAINED)]
    jobs.sort(key=lambda entry: entry["matches"])
    return {
        "matches": all(entry["matches"] for entry in jobs),
        "lines": jobs[0]["lines"] if jobs else [],
        "jobs": jobs,
    }


def progress(pool: Pool, job: str) -> dict[str, Any]:
    tasks = ((task, worker) for worker in pool.workers.values() for task in worker.held)
    return {
        "retried": pool.jobs[job].retried if job in pool.jobs else 0,
        "running": {str(t.key): worker.device.name for t, worker in tasks if t.needs.job == job},
        "workers": len(pool.dispatcher.matching(_needs(pool, job))),
    }


def _needs(pool: Pool, job: str) -> Needs:
    return pool.jobs[job].needs if job in pool.jobs else Needs(job)


def _device(pool: Pool, device: Device, now: float) -> dict[str, Any]:
    state, reasons = pool.state(device, now)
    report, worker = device.report, pool.worker_of(device)
    active = worker if state == "working" else None
    needs = active and (active.held[0].needs if active.held else active.last)
    return {
        "name": device.machine,
        "worker": device.name,
        "state": state,
        "reasons": list(reasons),
        "score": report.scores and round(score(report.scores), 3),
        "pid": report.pid if worker else None,
        "backend": report.backend,
        "model": report.model,
        "vram_bytes": report.vram_bytes,
        "labels": list(device.labels),
        "job": needs and {"id": needs.job, "user": needs.user, "kind": needs.kind},
        "tasks_per_s": active.tasks_per_s if active else 0.0,
        "bytes_per_s": active.bytes_per_s if active else 0.0,
    }


def _explain(pool: Pool, needs: Needs, waiting: int, now: float) -> dict[str, Any]:
    matching = set(pool.dispatcher.matching(needs))
    lines = []
    for device in sorted(pool.roster, key=lambda device: device.name):
        state, reasons = pool.state(device, now)
        found, worker = objections(needs, device), pool.worker_of(device)
        if not worker:
            found.append(f"{state}: {', '.join(reasons)}" if reasons else state)
        elif worker in matching:
            found.append("matches, and is at work" if worker.held else "matches")
        elif worker.address not in pool.dispatcher.workers:
            found.append("its worker is starting or stopping")
        elif not found:
            found.append("ruled out by the task's workers= or resources=")
        lines.append(f"{device.name}: {'; '.join(found)}")
    return {
        "id": needs.job,
        "user": needs.user,
        "kind": needs.kind,
        "require": needs.require,
        "waiting": waiting,
        "matches": bool(matching),
        "lines": lines or ["no machine has joined; run `gpugrid agent` on one"],
    }
