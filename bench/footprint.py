"""Memory and CPU of the processes that make up a node, stock or berth.

It reads /proc, so it must run as root in the node's PID namespace. The control plane and the
pods' own processes are not counted.
"""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kube import Object

# As /proc/PID/comm shows them, cut to 15 bytes.
STOCK = {"kubelet", "containerd", "containerd-shim", "kube-proxy"}
# What reference-node's pause image runs.
PAUSE = [b"/bin/busybox", b"sleep", b"2147483647"]


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    pss_kib: int
    cpu_seconds: float


def measure(seconds: float) -> Object:
    """Let the node settle for half of `seconds`, then watch it for `seconds`."""
    time.sleep(seconds / 2)
    before = {process.pid: process.cpu_seconds for process in node_processes()}
    began = time.monotonic()
    time.sleep(seconds)
    elapsed = time.monotonic() - began
    processes = list(node_processes())
    if not processes:
        raise RuntimeError("found no process of a node: run this in the node's PID namespace")
    cpu_seconds = sum(process.cpu_seconds - before.get(process.pid, 0) for process in processes)
    by_name = {
        name: [process for process in processes if process.name == name]
        for name in sorted({process.name for process in processes})
    }
    return {
        "pss_mib": pss_mib(processes),
        "cpu_percent": round(100 * cpu_seconds / elapsed, 3),
        "processes": {
            name: {"count": len(group), "pss_mib": pss_mib(group)}
            for name, group in by_name.items()
        },
    }


def pss_mib(processes: list[Process]) -> float:
    return round(sum(process.pss_kib for process in processes) / 1024, 1)


def node_processes() -> Iterator[Process]:
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            name = (folder / "comm").read_text().strip()
            if (folder / "cmdline").read_bytes().split(b"\0")[:-1] == PAUSE:
                name = "pause"
            elif name not in STOCK and not name.startswith("berth"):
                continue
            pss = re.search(r"^Pss: +(\d+)", (folder / "smaps_rollup").read_text(), re.MULTILINE)
            # Fields 16 and 17: the time of its reaped children, such as plugins.
            ticks = (folder / "stat").read_text().rpartition(")")[2].split()[13:15]
            # What clock_getcpuclockid(3) gives. An idle berth uses less than a tick.
            own_seconds = time.clock_gettime(~int(folder.name) << 3 | 2)
        except OSError:
            continue  # it has just exited
        cpu_seconds = own_seconds + sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        yield Process(int(folder.name), name, int(pss[1]) if pss else 0, cpu_seconds)
