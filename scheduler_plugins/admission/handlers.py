"""Who gets in, and stays in: the handlers for agents, workers and clients."""

import asyncio
import logging
import time
from typing import Any

from distributed.comm.core import Comm
from distributed.versions import get_versions

from gpugrid.connect.tls import subject
from gpugrid.errors import InputError, printable
from gpugrid.protocol.messages import KEY, LEASE_S, Heartbeat, HeartbeatReply, from_wire
from gpugrid.scheduler_plugins.admission.leases import protocol_objection, python_objection
from gpugrid.scheduler_plugins.dask_compat import patches as internals
from gpugrid.scheduler_plugins.placement.model import Worker
from gpugrid.scheduler_plugins.plugin import Placement

logger = logging.getLogger("gpugrid.scheduler")

CHECK_S = 0.5
_UNVOUCHED = (
    "no gpugrid agent vouches for this worker, so it gets no tasks; "
    "lend this machine with `gpugrid agent`"
)


class Door:
    def __init__(self, placement: Placement, stream_interval_s: float) -> None:
        self._placement, self._pool = placement, placement.pool
        self.scheduler = scheduler = placement.scheduler
        self._packages = get_versions()["packages"]
        self._checked_at = time.monotonic()
        self._known: set[str] = set()
        self.trusted: set[str] = set()  # ids of the scheduler's own workers, which get no tasks
        scheduler.handlers["gpugrid_heartbeat"] = self._heartbeat
        internals.wrap(scheduler.handlers, "register-worker", self._register_worker)
        internals.wrap(scheduler.handlers, "register-client", self._register_client)
        internals.wrap(scheduler.handlers, "heartbeat_worker", self._worker_heartbeat)
        internals.wrap(scheduler.stream_handlers, "long-running", self._long_running)
        internals.tune_streams(scheduler, stream_interval_s)
        internals.refuse_dialling(scheduler, self._is_gone)

    async def expel_the_silent(self) -> None:
        """Call every CHECK_S."""
        now = time.monotonic()
        # A big graph stalls the scheduler itself, and that is no one else's silence.
        if (late_s := now - self._checked_at - CHECK_S) > CHECK_S / 5:
            self._pool.excuse(late_s, now)
        self._checked_at = now
        await self._expel(self._pool.unresponsive(now), "it or its agent is not answering")

    async def _heartbeat(self, heartbeat: Any) -> dict[str, Any]:
        try:
            if not isinstance(heartbeat, dict):
                raise InputError("that is not a heartbeat")
            if mismatch := protocol_objection(heartbeat.get("version")):
                raise InputError(mismatch)
            reply = await self._renew(from_wire(Heartbeat, heartbeat))
        except InputError as error:
            reply = HeartbeatReply(self.scheduler.id, error=str(error))
        return vars(reply)

    async def _renew(self, heartbeat: Heartbeat) -> HeartbeatReply:
        pool, name, now = self._pool, heartbeat.name, time.monotonic()
        at_work = any(map(pool.worker_of, pool.roster.devices(name)))
        if objection := pool.roster.objection(heartbeat, now, at_work):
            raise InputError(objection)
        await self._expel(pool.renew(heartbeat, now), "its lease has ended")
        for exit_ in heartbeat.exits:
            for culprit in pool.exited(name, exit_, now, time.time()):
                self._placement.crashed(culprit, name, exit_.detail)
        dropped, interval_s = pool.dropped(name, now), pool.roster.interval_s()
        return HeartbeatReply(self.scheduler.id, None, dropped, interval_s)

    async def _register_worker(self, register: Any, comm: Comm, **worker: Any) -> None:
        # Any client can read `extra`, and the lease is a secret.
        ticket = worker["extra"].pop(KEY, None)
        if worker["server_id"] not in self.trusted:
            address = self.scheduler.coerce_address(worker["address"])
            try:
                lease = await self._vouched(ticket, worker["versions"])
                # A new worker can have the port or the name of one whose end we have not seen.
                for stale in {address, self.scheduler.aliases.get(worker["name"], address)}:
                    await internals.cut_off(self.scheduler, stale)
                if not (device := self._pool.roster.leased(lease)):
                    raise InputError(_UNVOUCHED)
            except InputError as error:
                logger.warning(printable(f"refused the worker {worker['name']}: {error}"))
                await comm.write({"status": "error", "message": str(error), "time": time.time()})
                return
            packages = {**worker["versions"]["packages"], **ticket.get("packages", {})}
            admitted = Worker(address, lease, device, worker["nthreads"], packages)
            self._pool.admit(admitted, time.monotonic())
            self._known.add(address)
            logger.info(printable(f"{device.name} joins, at {address}"))
        await register(comm, **worker)

    async def _vouched(self, ticket: Any, versions: dict[str, Any]) -> str:
        if not isinstance(ticket, dict) or not isinstance(lease := ticket.get("lease"), str):
            raise InputError(_UNVOUCHED)
        if mismatch := protocol_objection(ticket.get("version")):
            raise InputError(mismatch)
        deadline = time.monotonic() + LEASE_S / 2  # a worker can outrun its agent's heartbeat
        while not (device := self._pool.roster.leased(lease)):
            if time.monotonic() > deadline:
                raise InputError(_UNVOUCHED)
            await asyncio.sleep(0.05)
        if mismatch := python_objection("its worker", versions["packages"], self._packages):
            self._pool.refusals[device.name] = mismatch
            raise InputError(mismatch)
        if self._pool.worker_of(device):
            raise InputError("another worker holds this lease already")
        return lease

    async def _register_client(self, register: Any, comm: Comm, client: str, versions: Any) -> None:
        if mismatch := python_objection("this client", versions["packages"], self._packages):
            await comm.write([{"op": "stream-start", "error": mismatch}])
            return
        await internals.drop_client(self.scheduler, client)
        if (certificate := comm.extra_info.get("peercert")) and (name := subject(certificate)):
            self._placement.members[client] = name
        await register(comm, client, versions)

    def _worker_heartbeat(self, heartbeat: Any, **report: Any) -> Any:
        if worker := self._pool.workers.get(report["address"]):
            self._pool.heard(worker, report.get("executing") or (), time.monotonic())
            worker.sending_s += internals.sending_s(report["metrics"])
        return heartbeat(**report)

    def _long_running(self, handle: Any, **message: Any) -> None:
        handle(**message)
        self._placement.seceded(message["key"], message["worker"])

    def _is_gone(self, address: str) -> bool:
        return address in self._known and address not in self.scheduler.workers

    async def _expel(self, workers: list[Worker], reason: str) -> None:
        for worker in workers:
            logger.info(printable(f"{worker.device.name} leaves: {reason}"))
        await asyncio.gather(*(internals.cut_off(self.scheduler, w.address) for w in workers))
