"""Follows a job at the scheduler: where its tasks run, why they wait, and when to give up."""

import asyncio
import time
from collections.abc import Mapping

from distributed import Client
from msgspec import convert

from gpugrid.client import log
from gpugrid.client.dask_compat import ask
from gpugrid.client.summary import Summary
from gpugrid.errors import JobError
from gpugrid.protocol.answers import JobProgress, WhyWaiting
from gpugrid.units import format_time

RECONNECT_S = 30.0
_POLL_S = 0.25
_QUIET_S = 1.0  # a worker that is being replaced is not worth a message
_REPEAT_S = 30.0
_MOST_LINES = 8


def unreachable() -> JobError:
    return JobError("the scheduler no longer answers; check that `gpugrid scheduler` runs")


class Watch:
    """What the scheduler last said of one job. `run` keeps it up to date."""

    def __init__(self, client: Client, job: str, wait_s: float | None, summary: Summary) -> None:
        self._client, self._job, self._wait_s, self._summary = client, job, wait_s, summary
        self.unfinished = 0  # tasks, as their owner counts them
        self.workers = 1  # that match the job
        self.running: Mapping[str, str] = {}  # task key to worker
        self.is_answering = True
        self.failure: JobError | None = None
        self._said: list[str] = []
        self._awake_s = 0.0
        self._said_at = -_REPEAT_S

    async def run(self) -> None:
        ticking = asyncio.create_task(self._tick())
        try:
            await self._poll()
        finally:
            ticking.cancel()

    async def _tick(self) -> None:
        """Keeps a clock that stands still while this process is stopped or its machine sleeps."""
        while True:
            began = time.monotonic()
            await asyncio.sleep(_POLL_S)
            self._awake_s += min(time.monotonic() - began, 2 * _POLL_S)

    async def _poll(self) -> None:
        answered = served = 0.0
        while not self.failure:
            await asyncio.sleep(_POLL_S)
            try:
                state = convert(await ask(self._client, "gpugrid_job", job=self._job), JobProgress)
                self.workers, self.running = state.workers, state.running
                answered, self.is_answering = self._awake_s, True
                if self.workers or not self.unfinished:
                    served = answered
                else:
                    self._summary.waited_s += _POLL_S
                    await self._explain(answered - served)
            except (OSError, RuntimeError):  # the second from a client that has closed
                self.is_answering = False
                if (silent_s := self._awake_s - answered) > _QUIET_S:
                    self._say(["lost the scheduler; trying again"])
                patience_s = RECONNECT_S if self._wait_s is None else min(self._wait_s, RECONNECT_S)
                if silent_s > max(patience_s, _QUIET_S):
                    self.failure = unreachable()
            if self._client.status == "closed":
                self.failure = unreachable()

    async def _explain(self, waited_s: float) -> None:
        is_late = self._wait_s is not None and waited_s > self._wait_s
        if waited_s < _QUIET_S and not is_late:
            return
        answer = convert(await ask(self._client, "gpugrid_why", job=self._job), WhyWaiting)
        if answer.matches:
            return
        lines = answer.lines or ["no agent has joined"]
        if (more := len(lines) - _MOST_LINES) > 0:
            lines = [*lines[:_MOST_LINES], f"and {more} more; see `gpugrid why`"]
        if is_late:
            self.failure = JobError(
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
