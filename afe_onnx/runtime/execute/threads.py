"""Use the cores, and give the same bytes on any number of them.

A library that splits a sum among its threads rounds it differently for each number of threads. So
afe gives BLAS one thread (see `usual_float_flags`) and onnxruntime a fixed number, and runs
whole tasks side by side.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_WORKERS = 8  # each holds its own activations or matrices


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count() -> int:
    """How many tasks to run at once."""
    return min(cores(), _MOST_WORKERS)


def side_by_side(task: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The task's result for each item, in their order."""
    with ThreadPoolExecutor(worker_count()) as pool:
        return list(pool.map(task, items))
