#!/usr/bin/env python3
"""Simulated nodes at scale: berth's memory, and the pods' throughput. bench/simulated runs this."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kube import Api, Object, is_ready
from tenantbench import CLUSTER, memory_mib, show

NODES = "/api/v1/nodes?labelSelector=berth/provider%3Dsimulated"
SETS = "/apis/apps/v1/namespaces/load/replicasets"
PODS_IN_A_SET = 100
TARGET_MIB = 0.25
OURS = "berth's simulated nodes"
PROGRAMS = {
    "kube-apiserver": "API server",
    "kube-controller": "controller manager",
    "kube-scheduler": "scheduler",
    "etcd": "etcd",
}


def is_ours(process: Path) -> bool:
    return b"--provider" in (process / "cmdline").read_bytes()


def cpu_time() -> collections.Counter[str]:
    """By program, in hundredths, since each began."""
    spent = collections.Counter[str]()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name = PROGRAMS.get((process / "comm").read_text().strip(), "the rest")
            ticks = sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13]))
            spent[OURS if is_ours(process) else name] += ticks * 100 // os.sysconf("SC_CLK_TCK")
    return spent


def timed(condition: Callable[[], bool]) -> float:
    """It asks seldom, since a list of this size is itself a load."""
    began = time.monotonic()
    while not condition():
        time.sleep(1)
    return time.monotonic() - began


def usable_nodes(api: Api) -> int:
    nodes = api.call("GET", NODES)["items"]
    return sum(is_ready(node) and len(node["spec"]["taints"]) == 1 for node in nodes)


def replica_set(name: str) -> Object:
    labels = {"set": name}
    container = {"name": "main", "image": "app", "resources": {"requests": {"cpu": "100m"}}}
    pod = {
        "containers": [container],
        "nodeSelector": {"berth/provider": "simulated"},
        "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}],
    }
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": PODS_IN_A_SET, "selector": {"matchLabels": labels}, "template": template}
    return {"metadata": {"name": name}, "spec": spec}


def ready_pods(api: Api) -> int:
    return sum(each["status"].get("readyReplicas", 0) for each in api.call("GET", SETS)["items"])


def load(apis: list[Api], pods: int) -> None:
    """Gives each that many pods, all at once."""
    for api in apis:
        api.create_namespace("load")
    before, began = cpu_time(), time.monotonic()
    for index in range(pods // PODS_IN_A_SET):
        for api in apis:
            api.call("POST", SETS, replica_set(f"set-{index}"))
    timed(lambda: all(ready_pods(api) == pods for api in apis))
    seconds, spent, total = time.monotonic() - began, cpu_time() - before, pods * len(apis)
    show(f"{total:,} simulated pods Ready", f"{seconds:.0f} s, {total / seconds:.0f} a second")
    show("Cores in use meanwhile", f"{spent.total() / 100 / seconds:.2f} of {os.cpu_count()}")
    for name, amount in spent.most_common():
        share = amount / spent.total()
        show(f"  CPU for each pod: {name}", f"{10 * amount / total:.1f} ms, {share:.0%}")


def show_memory(label: str, nodes: int) -> None:
    time.sleep(10)
    mib = memory_mib(is_ours)
    verdict = "met" if mib / nodes < TARGET_MIB else "missed"
    figure = f"{mib:.0f} MiB, {mib / nodes:.3f} MiB a node"
    show(label, f"{figure} (under {TARGET_MIB}, {verdict})" if nodes >= 1000 else figure)


@contextlib.contextmanager
def cluster(berth: str, *flags: str) -> Iterator[None]:
    create = [berth, "cluster", "create", "bench", "--pod-range=10.128.0.0/10", *flags]
    subprocess.run(create, check=True, stdout=subprocess.DEVNULL)
    yield
    subprocess.run([berth, "cluster", "delete", "bench"], check=True, capture_output=True)


@contextlib.contextmanager
def simulated(berth: str, *flags: str) -> Iterator[None]:
    node = [berth, "node", f"--kubeconfig={CLUSTER}/kubeconfig", "--provider=simulated", *flags]
    with subprocess.Popen(node, env=os.environ | {"BERTH_LOG": "warn"}) as process:
        try:
            yield
        finally:
            process.kill()


def at_scale(berth: str, nodes: int) -> None:
    api = Api(str(CLUSTER / "kubeconfig"))
    with simulated(berth, f"--nodes={nodes}"):
        seconds = timed(lambda: usable_nodes(api) == nodes)
        show(f"{nodes:,} simulated nodes Ready and schedulable", f"{seconds:.0f} s")
        show_memory("berth's memory with no pods", nodes)
        load([api], 10 * nodes)
        show_memory("berth's memory with the pods", nodes)
        lapses = api.call("GET", "/api/v1/events?fieldSelector=reason%3DNodeNotReady")["items"]
        show("Times that a node or its pod was marked NotReady", str(len(lapses)))
    with simulated(berth, f"--nodes={nodes}"):
        # A pod that is made now is seen to after all those that were there.
        last = replica_set("last")
        api.call("POST", SETS, last | {"spec": last["spec"] | {"replicas": 1}})
        timed(lambda: ready_pods(api) > 10 * nodes)
        show_memory("berth's memory after a restart, with the pods", nodes)


def in_tenants(berth: str, nodes: int) -> None:
    apis = [Api(str(CLUSTER / "tenants" / name / "kubeconfig")) for name in ("a", "b")]
    with simulated(berth, f"--nodes={nodes}", "--pools=2", "--tenants=a,b"):
        seconds = timed(lambda: all(usable_nodes(api) == nodes for api in apis))
        show(f"{nodes} simulated nodes in two pools, Ready in two tenants", f"{seconds:.0f} s")
        load(apis, 10 * nodes)
        show_memory("berth's memory with the pods", nodes)


def main() -> None:
    berth, nodes = sys.argv[1], int(sys.argv[2])
    with cluster(berth):
        at_scale(berth, nodes)
    with cluster(berth, "--tenants=a,b"):
        in_tenants(berth, nodes // 10)


if __name__ == "__main__":
    main()
