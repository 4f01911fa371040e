"""Writes spans in the Trace Event format, which Perfetto opens."""

import json
import os
from collections.abc import Iterable
from typing import Any, Self

from gpugrid.data.output_file import OutputFile
from gpugrid.operations.map.batch_runner import TraceSpan

_MOST_NAMED = 64  # inputs of one span


class Trace:
    """A timeline file, with a process for each worker and a thread for each of its streams."""

    def __init__(self, path: str | os.PathLike[str], force: bool) -> None:
        self._path, self._force = path, force
        self._workers: dict[str, int] = {}
        self._streams: dict[tuple[str, str], int] = {}
        self._separator = ""

    def __enter__(self) -> Self:
        self._file = OutputFile(self._path, self._force)
        self._file.write(b'{"otherData": {"gpugrid_trace": 1}, "traceEvents": [\n')
        return self

    def __exit__(self, *_: object) -> None:
        """The trace of a job that failed is worth having too."""
        with self._file:
            self._file.write(b"\n]}\n")
            self._file.commit()

    def add(self, worker: str, spans: Iterable[TraceSpan]) -> None:
        events: list[dict[str, Any]] = []
        for span in sorted(spans, key=lambda span: span.start):
            if worker not in self._workers:
                self._workers[worker] = len(self._workers) + 1
                events.append(_name("process_name", worker, pid=self._workers[worker]))
            place = {"pid": self._workers[worker]}
            is_new = (worker, span.stream) not in self._streams
            place["tid"] = self._streams.setdefault(
                (worker, span.stream), 1000 + len(self._streams)
            )
            if is_new:
                events.append(_name("thread_name", span.stream, **place))
            details: dict[str, Any] = {"inputs": span.inputs[:_MOST_NAMED]}
            if span.stage != "kernel":
                details["bytes"] = span.size
            times = {"ts": round(1e6 * span.start), "dur": int(1e6 * span.seconds)}
            events.append(
                {
                    "name": span.stage,
                    "cat": span.stage,
                    "ph": "X",
                    **times,
                    **place,
                    "args": details,
                }
            )
        if events:
            self._file.write((self._separator + ",\n".join(map(json.dumps, events))).encode())
            self._separator = ",\n"


def _name(kind: str, name: str, **place: int) -> dict[str, Any]:
    return {"name": kind, "ph": "M", **place, "args": {"name": name}}
