#!/usr/bin/env python3
"""What a tenant costs, beside the tenant system. bench/tenants runs this."""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import netbench
import podbench
from kube import Api

CLUSTER = Path("/var/lib/berth/clusters/bench")
IMAGE = "localhost/busybox:test"
SETTLE_SECONDS = 30
PODS = 61
STREAMS = 61


def memory_mib(is_counted: Callable[[Path], bool]) -> float:
    """The summed PSS of some processes."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found = re.search(r"^Pss: +(\d+)", (process / "smaps_rollup").read_text(), re.MULTILINE)
            total += int(found[1]) if found and is_counted(process) else 0
    return total / 1024


def is_control_plane(process: Path) -> bool:
    return (process / "cwd").readlink().is_relative_to(CLUSTER)


def is_node(process: Path) -> bool:
    return b"--node-name" in (process / "cmdline").read_bytes()


def settled_memory() -> tuple[float, float]:
    """That of all control planes, and that of one node's daemon."""
    time.sleep(SETTLE_SECONDS)
    return memory_mib(is_control_plane), memory_mib(is_node) / 2


def create(berth: str, name: str) -> float:
    began = time.monotonic()
    subprocess.run([berth, "tenant", "create", name], check=True, capture_output=True)
    return time.monotonic() - began


def pod_starts(apis: list[Api]) -> list[float]:
    """The median for each, from pods that take turns."""
    options = argparse.Namespace(image=IMAGE, callback=None, timeout=60)
    benches = [podbench.Bench(api, "bench-node-0", options) for api in apis]
    samples: list[list[float]] = [[] for _ in apis]
    for bench in benches:
        bench.open()
    for index in range(PODS + 1):
        for bench, times in zip(benches, samples, strict=True):
            batch = [[f"pod-{index}"]]
            times.append(bench.timed(bench.create, batch, ["ready"])["ready"]["p50_ms"])
            bench.timed(bench.delete, batch, ["gone"])
            time.sleep(0.7)  # for the events and the reports that follow
    return [statistics.median(times[1:]) for times in samples]


def throughputs(apis: list[Api]) -> list[list[float]]:
    """Samples for each, from a pod on one node to a pod on the other, taking turns."""
    pairs = []
    for index, api in enumerate(apis):
        namespace = f"stream-{index}"
        api.create_namespace(namespace)
        nodes = "bench-node-0", "bench-node-1"
        pairs.append([netbench.start_pod(api, namespace, node, node, IMAGE) for node in nodes])
    rounds = [[netbench.stream(*pair) for pair in pairs] for _ in range(STREAMS)]
    return [list(samples) for samples in zip(*rounds, strict=True)]


def show(name: str, figure: str) -> None:
    print(f"{name:<62}{figure}", flush=True)


def main() -> None:
    berth, count = sys.argv[1], int(sys.argv[2])
    alone, bare_node = settled_memory()
    times = [create(berth, "t0")]
    with_one, _ = settled_memory()

    apis = [Api(str(CLUSTER / folder / "kubeconfig")) for folder in ("", "tenants/t0")]
    times += [create(berth, f"t{index}") for index in range(1, count)]
    with_all, node = settled_memory()
    show("Control plane of system", f"{alone:.0f} MiB")
    show("Added by the first tenant, with the shared etcd", f"{with_one - alone:.0f} MiB")
    show("Added by each further tenant", f"{(with_all - with_one) / (count - 1):.0f} MiB")
    show("tenant create", f"{statistics.median(times):.1f} s, {max(times):.1f} s at worst")
    show("Node memory for each idle tenant (target 5 MiB)", f"{(node - bare_node) / count:.2f} MiB")

    for index in range(1, count):
        delete = [berth, "tenant", "delete", f"t{index}", "--yes"]
        subprocess.run(delete, check=True, capture_output=True)
    system, tenant = pod_starts(apis)
    figure = f"{system:.1f} ms, {tenant:.1f} ms: {tenant / system:.2f}x"
    show("Create to Ready, in system and in a tenant (target 1.25x)", figure)
    plain, vpc = throughputs(apis)
    ratio = statistics.median(ours / theirs for ours, theirs in zip(vpc, plain, strict=True))
    figure = f"{statistics.median(plain):.1f}, {statistics.median(vpc):.1f} Gbit/s: {ratio:.0%}"
    show("Across nodes, in plain VXLAN and in a VPC (target 80%)", figure)


if __name__ == "__main__":
    main()
