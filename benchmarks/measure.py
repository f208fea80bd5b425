"""Timing and memory measurements that are robust on a noisy machine. Linux only."""

import ctypes
import gc
import re
import resource
import time
from pathlib import Path

import numpy as np

from pnode._petsc.ts_pool import clear_stepper_pool

MIB = 2**20
RESET_PEAK_RSS = "5"  # The command for /proc/self/clear_refs that resets VmHWM.


def get_wall_and_user_time():
    """Return both clocks in seconds, as an array for the `clock` of `time_interleaved`."""
    return np.array([time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_utime])


def time_interleaved(runs, round_count, clock=time.perf_counter):
    """Call every function in the dict `runs` once per round, and return its times under its key.

    Each round starts with a different run, to balance the effects of the order.
    """
    names = list(runs)
    times = {name: [] for name in names}
    for round_index in range(round_count):
        for name in names[round_index % len(names) :] + names[: round_index % len(names)]:
            start_time = clock()
            runs[name]()
            times[name].append(clock() - start_time)
    return times


def compute_speedup(times, baseline_times):
    """Return the median over the rounds of `baseline_times / times`.

    A ratio within one round is insensitive to slow changes in the machine's speed.
    """
    return np.median(np.divide(baseline_times, times), axis=0)


def read_status_bytes(field):
    """Return a memory field of /proc/self/status in bytes."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1])


def measure_peak_memory(run):
    """Return the peak increase in resident bytes during `run()`, including PETSc's vectors."""
    # Free cached memory first. Otherwise `run` would reuse it without increasing the RSS.
    clear_stepper_pool()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(RESET_PEAK_RSS)
    initial_bytes = read_status_bytes("VmRSS")
    run()
    return read_status_bytes("VmHWM") - initial_bytes


def get_cpu_name():
    """Return the CPU's model name, or None if /proc/cpuinfo has none."""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else None
