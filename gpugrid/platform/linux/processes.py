"""Finds and kills processes. Every guard imports this, so it stays small."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, NamedTuple

from gpugrid.platform.linux import libc

if TYPE_CHECKING:
    from subprocess import Popen

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_KEEPCAPS = 1, 4, 8
_PR_SET_CHILD_SUBREAPER = 36
_CAPABILITIES_VERSION, _CAP_SYS_ADMIN = 0x20080522, 21
_M_ARENA_MAX = -8
_TICKS_PER_S = os.sysconf("SC_CLK_TCK") if sys.platform == "linux" else 100
SHORT_NAME_LENGTH = 15  # the kernel cuts names there, and so does `ps -e`


class Stat(NamedTuple):
    """What /proc says of one process."""

    parent: int
    cpu_s: float  # its own, and that of the children it has waited for


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def census() -> frozenset[tuple[str, int]]:
    """The entries of /proc. A new process with an old one's PID has another inode."""
    with os.scandir("/proc") as entries:
        return frozenset((each.name, each.inode()) for each in entries)


def exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


def read(pid: int, name: str) -> bytes:
    """A file of a process in /proc; empty if the process has gone or hides it."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as stream:
            return stream.read(4096)
    except OSError:
        return b""


def stat(pid: int) -> Stat | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    return Stat(int(fields[1]), sum(map(int, fields[11:15])) / _TICKS_PER_S) if fields else None


def name_of(pid: int) -> str | None:
    short = read(pid, "comm").decode(errors="replace").removesuffix("\n")
    if len(short) == SHORT_NAME_LENGTH:
        for word in read(pid, "cmdline").decode(errors="replace").split("\0")[:2]:
            if (full := os.path.basename(word)).startswith(short):
                return full
    return short or None


def descendants(
    root: int, but: Container[int] = (), older: frozenset[tuple[str, int]] = frozenset()
) -> list[int]:
    """Parents come before their children. Those in `but` are left out, with all below them.

    `older` is a census from when `root` had no children. Its processes need not be read.
    """
    if root == os.getpid():
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []
    children: dict[int, list[int]] = {}
    for pid in sorted(int(name) for name, _ in census() - older if name.isdigit()):
        if pid not in but and (found := stat(pid)):
            children.setdefault(found.parent, []).append(pid)
    tree = children.pop(root, [])
    for pid in tree:
        tree.extend(children.pop(pid, ()))
    return tree


def kill(victims: list[int]) -> list[int]:
    """SIGKILL each of `victims`, which must be the caller's own descendants."""
    signalled = send(signal.SIGKILL, victims)
    hasten(victims)
    return signalled


def send(number: int, receivers: list[int]) -> list[int]:
    """Returns those that got the signal."""
    signalled = []
    for pid in receivers:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
            signalled.append(pid)
    return signalled


def hasten(victims: list[int]) -> None:
    """A process needs the CPU to die, and must not queue for it behind the owner's programs."""
    for pid in victims:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, int(thread), 0)


def adopt_orphans() -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_orphans(children: Container[int]) -> bool:
    """Kill what the caller has adopted beside its `children`. Returns whether there was any."""
    orphans = descendants(os.getpid(), but=children)
    kill(orphans)
    for pid in orphans:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
    return bool(orphans)


def thaw(child: "Popen[bytes]") -> None:
    child.send_signal(signal.SIGCONT)


def die_with_parent() -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def become(uid: int, gid: int, may_mount: bool = False) -> None:
    """For good, with no other capability. No process of that user may trace this one."""
    libc.prctl(_PR_SET_KEEPCAPS, 1)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kept = may_mount << _CAP_SYS_ADMIN  # effective and permitted, but not inherited
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), (ctypes.c_uint32 * 6)(kept, kept)
    libc.call("capset", header, sets)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.prctl(_PR_SET_DUMPABLE, 0)


def share_one_heap() -> None:
    """glibc would give new threads heaps of their own, and each keeps what was freed in it."""
    if mallopt := getattr(libc.library(), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """By itself, glibc gives the system only what is free at the end of its heap."""
    if malloc_trim := getattr(libc.library(), "malloc_trim", None):
        malloc_trim(0)


class Family:
    """Knows which processes descend from some roots, looking each one up only once."""

    def __init__(self, roots: list[int], but: Iterable[int] = ()) -> None:
        """Those in `but` are left out, with all below them."""
        self._roots = set(roots)
        self._known = dict.fromkeys(but, False)

    def __contains__(self, pid: int) -> bool:
        if pid in self._roots:
            return True
        if pid not in self._known:
            if pid <= 0 or (found := stat(pid)) is None:
                return False
            self._known[pid] = found.parent in self
        return self._known[pid]

    def cpu_s(self) -> float:
        stats = [stat(pid) for pid in self.forget_the_dead() if pid in self]
        return sum(each.cpu_s for each in stats if each)

    def forget_the_dead(self) -> list[int]:
        """Their PIDs may be given out again. Returns the living."""
        alive = pids()
        self._known = {pid: self._known[pid] for pid in alive if pid in self._known}
        return alive
