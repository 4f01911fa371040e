"""Carries what a submitter's process prints to its job's home, marked with the input.

All of it goes down one pipe, whoever writes it: Python, a C library or a child. The process puts
labels into that same pipe, so they stay in step with the text.
"""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Self

from gpugrid.units import KIB

_LABEL = re.compile(rb"\0gpugrid (\d) ([^\n]*)\n")
_BEGUN, _ENDED, _MARK = b"+", b"-", b"="
_LONGEST_LINE = 2 * KIB


class Allowance:
    """Lets a burst of text through, and a trickle after it."""

    def __init__(self, burst_bytes: int) -> None:
        self._burst = self._left = float(burst_bytes)
        self._at, self._is_cut = time.monotonic(), False

    def admit(self, line: bytes) -> bytes:
        """The line; or for the first that does not fit, a note; or nothing."""
        now = time.monotonic()
        self._left = min(self._left + (now - self._at) * self._burst / 64, self._burst)
        self._at, was_cut = now, self._is_cut
        self._is_cut = self._left < (self._burst / 4 if was_cut else len(line))
        if self._is_cut:
            return b"" if was_cut else b"(too much output: some is left out)\n"
        self._left -= len(line)
        return line


class Labels:
    """In the process: says whose output follows, for the length of each task.

    It has its own descriptor of the pipe, since a function may redirect the usual ones.
    """

    def __init__(self, line: int, is_on: bool) -> None:
        self._line, self._pipe = line, os.dup(2) if is_on else None

    def set(self, label: str) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError, ValueError):  # the function may have closed them
                sys.stdout.flush()
            with contextlib.suppress(OSError):
                if sys.platform != "win32":  # a program that the function ran may have changed it
                    os.set_blocking(self._pipe, True)
                os.write(self._pipe, b"\0gpugrid %d %s\n" % (self._line, label.encode()))

    def mark(self) -> None:
        """The listener's `has_caught_up` is set once it has handed on all that came before."""
        self.set(_MARK.decode())

    def __enter__(self) -> Self:
        self.set(_BEGUN.decode())
        return self

    def __exit__(self, *_: object) -> None:
        self.set(_ENDED.decode())


class Listener:
    """Collects the output of one task, and hands it to `tell`."""

    def __init__(self, tell: Callable[[bytes], object]) -> None:
        self.has_ended, self.has_caught_up = threading.Event(), threading.Event()
        self._tell, self._allowance, self._lines = tell, Allowance(64 * KIB), bytearray()

    def add(self, label: bytes, text: bytes) -> None:
        for line in text.splitlines():
            self._lines += self._allowance.admit(b"%s%s\n" % (label, line[:_LONGEST_LINE]))

    def flush(self) -> None:
        lines, self._lines = bytes(self._lines), bytearray()
        with contextlib.suppress(Exception):  # no task fails, or waits for ever, for want of a log
            if lines:
                self._tell(lines)


class OutputReader:
    """In the worker: reads one process's pipe, for the listener of each of its sockets."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.listeners: dict[int, Listener] = {}
        self.has_ended = False
        self._line: int | None = None
        self._label = b""
        threading.Thread(
            target=self._read, args=(pipe,), name="gpugrid-output", daemon=True
        ).start()

    def _read(self, pipe: IO[bytes]) -> None:
        rest = b""
        with pipe:
            while data := os.read(pipe.fileno(), 64 * KIB):
                data = rest + data
                cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                if len(data) - cut > 2 * _LONGEST_LINE:
                    cut = len(data) - _LONGEST_LINE
                self._take(data[:cut])
                rest = data[cut:]
        self._take(rest)
        self.has_ended = True
        for listener in self.listeners.copy().values():
            listener.has_caught_up.set()
            listener.has_ended.set()

    def _take(self, data: bytes) -> None:
        text, *labelled = _LABEL.split(data)
        self._add(text)
        for line, label, text in zip(*[iter(labelled)] * 3, strict=True):
            self._switch(int(line), label)
            self._add(text)
        for listener in self.listeners.copy().values():
            listener.flush()

    def _switch(self, line: int, label: bytes) -> None:
        if label == _ENDED:
            self._line = None if self._line == line else self._line
            if listener := self.listeners.get(line):
                listener.flush()
                listener.has_ended.set()
        elif label == _MARK:
            if listener := self.listeners.get(line):
                listener.flush()
                listener.has_caught_up.set()
        elif label != _BEGUN:
            self._line, self._label = line, label + b": "
        elif self._line is None:  # otherwise another task's call is under way
            self._line, self._label = line, b""

    def _add(self, text: bytes) -> None:
        if text and self._line is not None and (listener := self.listeners.get(self._line)):
            listener.add(self._label, text)
