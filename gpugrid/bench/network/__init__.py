"""Separate hosts on one machine, joined by links of a set rate and delay. It takes root on Linux.

with Network(["head", "desk"], bits_per_s=1e9, round_trip_s=0.01) as network:
    with network.on("desk"):
        ...  # sockets, threads and processes that start here belong to that host
"""

import contextlib
import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

from gpugrid.errors import JobError

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_IFF_UP, _IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x1, 0x1000, 0x4000
_CHECKSUMS_AND_SEGMENTS = 0x3  # left to the device, so that the switch sees few, large packets


class Network:
    """A network namespace for each host, which reaches the others and nothing else.

    Each host's link to the switch carries `bits_per_s` of IP packets each way.
    """

    def __init__(self, hosts: Sequence[str], bits_per_s: float, round_trip_s: float) -> None:
        self.addresses = {host: f"10.77.0.{n}" for n, host in enumerate(hosts, 1)}
        self._link = {"bytes_per_s": bits_per_s / 8, "delay_s": round_trip_s / 2}
        self._namespaces: dict[str, int] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            try:
                devices = {ip: self._add(host, stack) for host, ip in self.addresses.items()}
            except OSError as error:
                problem = f"cannot make network namespaces ({error.strerror})"
                raise JobError(f"{problem}; run as root, on Linux with /dev/net/tun") from None
            command = [sys.executable, "-m", "gpugrid.bench.network.switch"]
            self._switch = stack.enter_context(
                subprocess.Popen(
                    [*command, json.dumps({"devices": devices, **self._link})],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pass_fds=list(devices.values()),
                    process_group=0,  # it ends with its input, not with a Ctrl-C
                )
            )
            self._tell()
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @contextlib.contextmanager
    def on(self, host: str) -> Iterator[None]:
        """Put this thread on that host."""
        with _returning():
            _call("setns", self._namespaces[host], _CLONE_NEWNET)
            yield

    def sent_bytes(self, *hosts: str) -> int:
        """What those hosts have sent to others so far, headers included."""
        sent = self._tell()
        return sum(sent[self.addresses[host]] for host in hosts)

    def cut(self, one: str, other: str) -> None:
        """Drop all packets between two hosts and tell neither, as a firewall does."""
        self._tell(cut=[self.addresses[one], self.addresses[other]])

    def mend(self) -> None:
        """Undo every cut."""
        self._tell(mend=True)

    def _tell(self, **order: object) -> Any:
        assert self._switch.stdin and self._switch.stdout
        self._switch.stdin.write(json.dumps(order).encode() + b"\n")
        self._switch.stdin.flush()
        return json.loads(self._switch.stdout.readline())

    def _add(self, host: str, stack: contextlib.ExitStack) -> int:
        """Returns the far end of the host's one device."""
        with _returning():
            _call("unshare", _CLONE_NEWNET)
            self._namespaces[host] = os.open(_OWN_NAMESPACE, os.O_RDONLY)
            stack.callback(os.close, self._namespaces[host])
            stack.callback(os.close, device := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            flags = _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"lab", flags))
            fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTS)
            with socket.socket() as control:
                settings = (_SIOCSIFADDR, self.addresses[host]), (_SIOCSIFNETMASK, "255.255.255.0")
                for request, ip in settings:
                    value = struct.pack("16sH2x4s16x", b"lab", socket.AF_INET, socket.inet_aton(ip))
                    fcntl.ioctl(control, request, value)
                for name in (b"lo", b"lab"):
                    fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", name, _IFF_UP))
        return device


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    """Afterwards this thread is in the namespace that it is in now."""
    with open(_OWN_NAMESPACE, "rb") as before:
        try:
            yield
        finally:
            _call("setns", before.fileno(), _CLONE_NEWNET)


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
