"""Keeps an eye on a job from the scheduler's side: why it waits, and when to give up."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import TypeVar

from gpugrid.client.executors.remote import RECONNECT_S, Session, log
from gpugrid.client.summary import Summary
from gpugrid.client.versions import mismatches
from gpugrid.errors import InputError, JobError
from gpugrid.protocol.messages import PROTOCOL
from gpugrid.units import format_time

T = TypeVar("T")

_POLL_S = 0.25
_QUIET_S = 1.0  # a worker that is being replaced is not worth a message
_REPEAT_S = 30.0
_MOST_LINES = 8


class Watch:
    def __init__(
        self,
        session: Session,
        job: str,
        wait_s: float | None,
        summary: Summary,
        flights: Collection[object],
    ) -> None:
        self._session, self._job, self._summary, self._flights = session, job, summary, flights
        self._wait_s = wait_s
        self.workers = 1  # that match the job
        self.running: Mapping[str, str] = {}  # task key to worker
        self._failure: JobError | None = None
        self._has_plugin = True
        self._said: list[str] = []
        self._said_at = -_REPEAT_S

    def check(self, annotation: Mapping[str, object]) -> None:
        """Before any work starts, report the versions that differ from ours."""
        if self._session.in_process:
            return
        try:
            hello = self._session.ask("gpugrid_hello", protocol=PROTOCOL)
            versions = self._session.spawn(hello).result()
        except OSError:
            raise self._unreachable() from None
        self._has_plugin = versions is not None
        if versions is None and annotation.keys() & {"require", "rank"}:
            raise InputError("require and rank need gpugrid's plugin; use `gpugrid scheduler`")
        for line in mismatches(versions or {}):
            if line not in self._session.said:
                self._session.said.add(line)
                log.warning("%s", line)

    def wait_for(self, result: Future[T]) -> T:
        while True:
            with contextlib.suppress(TimeoutError):
                result.exception(timeout=0.1)
                break
            if self._failure:
                raise self._failure
        return result.result()

    def lost_runs(self) -> int:
        """How many task runs went down with their worker."""
        if self._has_plugin and not self._session.in_process:
            with contextlib.suppress(OSError):
                answer = self._session.spawn(self._session.ask("gpugrid_job", job=self._job))
                return int(answer.result()["retried"])
        return 0

    async def run(self) -> None:
        answered = served = time.monotonic()
        while self._has_plugin and not self._failure:
            await asyncio.sleep(_POLL_S)
            try:
                state = await self._session.ask("gpugrid_job", job=self._job)
                self.workers, self.running = state["workers"], state["running"]
                answered = time.monotonic()
                if self.workers or not self._flights:
                    served = answered
                else:
                    self._summary.waited_s += _POLL_S
                    await self._explain(answered - served)
            except (OSError, RuntimeError):  # the second from a client that has closed
                self._say(["lost the scheduler; trying again"])
                patience_s = RECONNECT_S if self._wait_s is None else min(self._wait_s, RECONNECT_S)
                if time.monotonic() - answered > patience_s:
                    self._failure = self._unreachable()
            if self._session.client.status == "closed":
                self._failure = self._unreachable()

    async def _explain(self, waited_s: float) -> None:
        is_hopeless = self._session.backend is not None
        is_late = self._wait_s is not None and waited_s > self._wait_s
        if waited_s < _QUIET_S and not (is_hopeless or is_late):
            return
        answer = await self._session.ask("gpugrid_why", job=self._job)
        if answer["matches"]:
            return
        lines = answer["lines"] or ["no agent has joined"]
        if len(lines) > _MOST_LINES:
            lines = [
                *lines[:_MOST_LINES],
                f"and {len(lines) - _MOST_LINES} more; see `gpugrid why`",
            ]
        if is_hopeless:
            self._failure = JobError(f"{'; '.join(lines)}; relax --require, or use --scheduler")
        elif is_late:
            self._failure = JobError(
                f"no worker within {format_time(self._wait_s or 0)} ({'; '.join(lines)});"
                " raise --wait, or ask for less"
            )
        else:
            self._say([f"waiting for a worker: {line}" for line in lines])

    def _say(self, lines: list[str]) -> None:
        now = time.monotonic()
        if lines != self._said and now - self._said_at >= _REPEAT_S:
            self._said, self._said_at = lines, now
            for line in lines:
                log.warning("%s", line)

    def _unreachable(self) -> JobError:
        return JobError("the scheduler no longer answers; check that `gpugrid scheduler` runs")
