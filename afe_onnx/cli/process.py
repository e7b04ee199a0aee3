"""Process-wide setup: streams and signals. The library itself never touches these."""

from __future__ import annotations

import atexit
import io
import os
import platform
import signal
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # options of mallopt


def repair_streams() -> None:
    """Point closed standard streams at the null device, so that no file takes their place."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)  # gets the lowest free descriptor
            os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, "w" if descriptor else "r"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def discard_stdout() -> None:
    """Drop what could not be printed, or the flush at exit would fail on it again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def clean_up_when_terminated() -> None:
    """Unwind on SIGTERM or SIGHUP, which removes temporary files, and then die of that signal."""
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        received.append(number)
        raise SystemExit(128 + number)

    @atexit.register  # the first to be registered runs last
    def die() -> None:
        for number in received:
            signal.raise_signal(number)

    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, unwind)


def share_one_heap() -> None:
    """Have glibc reuse freed tensors. It would keep a heap for each thread, and fill each."""
    if platform.libc_ver()[0] == "glibc":
        import ctypes

        set_option = ctypes.CDLL(None).mallopt
        set_option(_ARENA_MAX, 1)
        set_option(_MMAP_THRESHOLD, 32 << 20)  # smaller blocks are reused, without page faults
        set_option(_TRIM_THRESHOLD, 64 << 20)
