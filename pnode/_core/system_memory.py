"""The memory that this process uses, and the memory that is still available to it."""

import ctypes
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from pnode._core.mpi.threads import count_ranks_on_node


class _CgroupFiles(NamedTuple):
    """The files of the memory controller in one version of Linux control groups.

    Attributes:
        limits: The names of the files that contain limits.
        usage: The name of the file that contains the current usage.
        stat_prefix: The prefix of the counters in memory.stat that include nested groups.
    """

    limits: tuple[str, ...]
    usage: str
    stat_prefix: str


_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The key is the controller's name in /proc/self/cgroup, which is empty in version 2.
_CGROUP_FILES = {
    "": _CgroupFiles(("memory.max", "memory.high"), "memory.current", ""),
    "memory": _CgroupFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
# These count the page cache without tmpfs and shared memory.
_RECLAIMABLE_COUNTERS = ("active_file", "inactive_file")
# Resource limits also count the free pages of a fragmented heap, even after `trim_heap`.
_RLIMIT_SAFETY_FACTOR = 4


def get_used_memory(device: torch.device) -> int:
    """Return the bytes of torch's tensors on a CUDA device, or else the resident set size."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(psutil.Process().memory_info().rss)


def trim_heap() -> None:
    """Return the heap's free pages to the operating system, if the C library is glibc.

    glibc may not reuse the chunk that an aligned tensor has freed, even for a tensor of the same
    size. Storing one small object per step can thus keep that step's temporaries resident.
    """
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)


def get_available_memory(device: torch.device) -> int:
    """Return the number of bytes that this rank can still allocate.

    The result is the minimum over the node's memory, the enclosing control groups, the process's
    resource limits and, if it is a CUDA device, `device`. The first two are divided equally among
    the ranks on the node.
    """
    node_bytes = min([psutil.virtual_memory().available, *_iter_cgroup_available_bytes()])
    available_bytes = node_bytes // count_ranks_on_node()
    memory_info = psutil.Process().memory_info()
    for resource_type, used_bytes in (
        (resource.RLIMIT_AS, memory_info.vms),
        (resource.RLIMIT_DATA, getattr(memory_info, "data", 0)),
    ):
        soft_limit, _ = resource.getrlimit(resource_type)
        if soft_limit != resource.RLIM_INFINITY:
            usable_bytes = (soft_limit - used_bytes) // _RLIMIT_SAFETY_FACTOR
            available_bytes = min(available_bytes, usable_bytes)
    if device.type == "cuda":
        available_bytes = min(available_bytes, get_free_device_memory(device))
    return int(max(available_bytes, 0))


def get_free_device_memory(device: torch.device) -> int:
    """Return the free bytes on a CUDA device, including those in torch's caching allocator."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes + cached_bytes


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the bytes available under each limit of each control group of this process."""
    for line in _read_text(_CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, group_name = line.split(":", 2)
        group = Path(group_name.lstrip("/"))
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            # The limits of ancestors apply too, and a container may see its group as the root.
            for ancestor in (group, *group.parents):
                directory = _CGROUP_ROOT / controller / ancestor
                yield from _iter_group_available_bytes(directory, _CGROUP_FILES[controller])


def _iter_group_available_bytes(directory: Path, files: _CgroupFiles) -> Iterator[int]:
    for limit_name in files.limits:
        limit = _read_text(directory / limit_name)
        if not limit.isdigit():  # The file is missing, or contains "max".
            continue
        counters = dict(re.findall(r"(\w+) (\d+)", _read_text(directory / "memory.stat")))
        reclaimable_bytes = sum(
            int(counters.get(files.stat_prefix + name, 0)) for name in _RECLAIMABLE_COUNTERS
        )
        used_bytes = int(_read_text(directory / files.usage) or 0)
        yield int(limit) - used_bytes + reclaimable_bytes


def _read_text(path: Path) -> str:
    """Return the stripped contents of a file, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
