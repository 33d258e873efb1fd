"""Hands the cores over from torch's threads to those of another runtime."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import torch

# About five times what it takes to start one of torch's threads again.
WORTH_A_THREAD_S = 3e-4
SOFT_PAUSE = 1


def with_the_cores(function: Callable[..., Any]) -> Callable[..., Any]:
    """OpenMP's threads spin for some 10 ms after torch's last op, and would slow `function`."""
    pause, took_s = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None), 0.0

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal took_s
        # With one thread, this may be a forked process, in which it would wait for its parent's.
        if pause and 1 < torch.get_num_threads() < took_s / WORTH_A_THREAD_S:
            pause(SOFT_PAUSE)
        started = time.perf_counter()
        result = function(*args, **kwargs)
        took_s = time.perf_counter() - started
        return result

    return call
