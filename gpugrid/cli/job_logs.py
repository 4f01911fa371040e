"""Prints a kept job's logs."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator

from gpugrid.client.jobs.results import KeptResults
from gpugrid.flags import print_json, say
from gpugrid.protocol.jobs import LogEntry


def print_logs(job: KeptResults, task: int | None, follow: bool, as_json: bool) -> None:
    """A program's streams go to ours of the same name, and the headings between them to stderr.

    A function has one stream for all that it prints, which goes to stdout.
    """
    entries = _follow(job, task) if follow else job.log_entries(task)
    if as_json:
        return _print_as_json(job.id, entries)
    info = job.info()
    shown = None if task is None and info.tasks.total > 1 else (task or 0, 1)
    with contextlib.suppress(BrokenPipeError):  # the reader has had enough, as `head` does
        for entry in entries:
            if shown != (shown := (entry.task, entry.attempt)):
                say(f"--- task {entry.task}, attempt {entry.attempt}")
            stream = getattr(sys, entry.name if info.kind == "run" else "stdout").buffer
            stream.write(entry.data)
            stream.flush()
    return None


def _follow(job: KeptResults, task: int | None) -> Iterator[LogEntry]:
    """In order of arrival, until the job, or that task, has ended."""
    last: LogEntry | None = None

    def news() -> tuple[list[LogEntry], bool] | None:
        if task is None:
            has_ended = job.info().ended_at is not None
        else:
            has_ended = job.page(task, 1)[0].state != "waiting"
        page = job.log_page(last, task, by_task=False)
        return (page, has_ended) if page or has_ended else None

    while page := job.poll(news)[0]:
        yield from page
        last = page[-1]


def _print_as_json(job: int, entries: Iterator[LogEntry]) -> None:
    streams: dict[tuple[int, int, str], bytearray] = defaultdict(bytearray)
    for entry in entries:
        streams[entry.task, entry.attempt, entry.name] += entry.data
    logs = [
        {"task": task, "attempt": attempt, "stream": name, "text": data.decode(errors="replace")}
        for (task, attempt, name), data in sorted(streams.items())
    ]
    print_json({"job": job, "logs": logs})
