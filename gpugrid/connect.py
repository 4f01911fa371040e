"""Reaching a scheduler. Dask is imported only when a connection is made."""

import asyncio
import contextlib
import ipaddress
import re
import ssl
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpugrid.config import Settings
from gpugrid.errors import InputError, JobError

if TYPE_CHECKING:
    from distributed import Security
    from distributed.comm import Comm

DEFAULT_PORT = 8786

_ADDRESS = re.compile(
    r"(?:(?P<scheme>tcp|tls)://)?(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>\w[\w.-]{0,252}))"
    r"(?::(?P<port>\d{1,5}))?/?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_address(text: str) -> Address:
    """Without a scheme, loopback means tcp and anything else tls. Refuses tcp off loopback."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or (port := int(match["port"] or DEFAULT_PORT)) > 65535:
        raise InputError(
            f"{text!r} is not an address; write it like tls://head:8786 or tcp://127.0.0.1:8786"
        )
    host = match["v6"] or match["host"]
    scheme = (match["scheme"] or ("tcp" if is_loopback(host) else "tls")).lower()
    if scheme == "tcp" and not is_loopback(host):
        raise InputError(
            f"{text}: off loopback the grid needs mutual TLS; use tls:// with certificates "
            "from `gpugrid init`, `invite` and `join`"
        )
    return Address(scheme, host, port)


def security_for(address: str, settings: Settings) -> "Security | None":
    """What Dask needs to speak with the grid at `address`; None where that is no certificate."""
    if address.startswith("inproc://") or (parsed := parse_address(address)).scheme == "tcp":
        return None
    from gpugrid.tls import GridSecurity

    return GridSecurity(settings.tls, parsed.port)


def keep_inproc_local() -> None:
    """Call before using ``inproc://``: to name such an address, Dask aims a socket at 8.8.8.8."""
    from distributed.comm.inproc import global_manager

    global_manager._ip = global_manager._ip or "127.0.0.1"


class Link:
    """A connection for repeated requests, opened on demand and again after a failure."""

    def __init__(self, address: str, settings: Settings) -> None:
        self._security = security_for(address, settings)
        self.address = address if address.startswith("inproc://") else str(parse_address(address))
        self._comm: Comm | None = None

    async def call(self, op: str, timeout_s: float = 5.0, **args: object) -> Any:
        """The answer of the scheduler's handler `op`. Raises JobError if there is none in time."""
        try:
            async with asyncio.timeout(timeout_s):
                self._comm = self._comm or await self._open()
                await self._comm.write({"op": op, **args})
                answer = await self._comm.read()
        except BaseException as error:
            self.close()
            if isinstance(error, Exception):
                raise JobError(self._explain(error)) from None
            raise
        if answer is None:
            raise JobError(
                f"the scheduler at {self.address} lacks gpugrid's plugin; start it with "
                "`gpugrid scheduler`, or add --preload gpugrid.scheduler_plugins"
            )
        if isinstance(answer, dict) and answer.get("status") == "uncaught-error":
            raise JobError(f"the scheduler at {self.address} failed: {answer['exception_text']}")
        return answer

    def close(self) -> None:
        comm, self._comm = self._comm, None
        if comm:
            comm.abort()

    async def _open(self) -> "Comm":
        from distributed.comm.registry import get_backend

        # Dask's own connect() retries a refused connection until its time is up.
        scheme, location = self.address.split("://")
        options = self._security.get_connection_args("client") if self._security else {}
        connector = get_backend(scheme).get_connector()
        comm: Comm = await connector.connect(location, deserialize=False, **options)
        self._comm = comm
        await comm.write(ours := comm.handshake_info())
        comm.handshake_options = comm.handshake_configuration(ours, await comm.read())
        return comm

    def _explain(self, error: BaseException) -> str:
        causes = []
        cause: BaseException | None = error
        while cause and cause not in causes:
            causes.append(cause)
            cause = getattr(cause, "real_error", None) or cause.__cause__
        where = f"the scheduler at {self.address}"
        fix = "check the address and that `gpugrid scheduler` runs there"
        if isinstance(error, TimeoutError):
            return f"{where} does not answer; {fix}"
        if isinstance(last := causes[-1], ssl.SSLCertVerificationError):
            detail = getattr(last, "verify_message", None) or last.args[-1]
            return f"{where} is not this grid's ({detail}); check the address, or join again"
        hung_up = isinstance(last, ssl.SSLError | ConnectionResetError | BrokenPipeError)
        if isinstance(last, OSError) and last.strerror and not hung_up:
            return f"cannot reach {where} ({last.strerror}); {fix}"
        if self._security:
            return (
                f"{where} closed the connection; if it runs with TLS, this credential is "
                "revoked or another grid's: ask for a new `gpugrid invite`"
            )
        return f"{where} closed the connection; if it runs with TLS, write tls://"


def call(address: str, op: str, settings: Settings, timeout_s: float = 5.0, **args: object) -> Any:
    """One request, from any thread. Raises JobError if the scheduler is unreachable."""
    from concurrent.futures import ThreadPoolExecutor

    link = Link(address, settings)

    async def once() -> Any:
        with contextlib.closing(link):
            return await link.call(op, timeout_s, **args)

    # In a thread, because a notebook's own thread already runs a loop.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, once()).result()
