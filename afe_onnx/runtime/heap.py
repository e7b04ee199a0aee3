"""Give freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps the holes between small, long-lived blocks, and each layer leaves some more."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
