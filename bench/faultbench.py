#!/usr/bin/env python3
"""Time how soon a fault is explained, and how soon its repair takes effect. `faults` runs this.

An explanation is timed from the request that creates the pod until its status and an event both
give the cause and a fix. A recovery is timed from the end of the repair until the pod is Ready.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kube import Api, Object, is_ready, summary, wait_until

TARGET_MS = 2000
IN_NAMESPACE = "/api/v1/namespaces/default"
CONTAINERS = "/var/lib/berth/node/runtime/containers"

api = Api(os.environ["KUBECONFIG"])
berth, rounds = sys.argv[1], int(sys.argv[2])

# Injects a fault, yields the words that explain it and what the pod must ask for, and repairs it.
Fault = Iterator[tuple[str, Object]]


def run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


def create(name: str, container: Object) -> None:
    container = {"name": "main", "image": "localhost/app:test", "command": ["/bin/app"]} | container
    volumes = container.pop("volumes", [])
    spec = {"nodeName": "patient", "containers": [container], "volumes": volumes}
    api.call("POST", f"{IN_NAMESPACE}/pods", {"metadata": {"name": name}, "spec": spec})


def get(name: str) -> Object:
    return api.call("GET", f"{IN_NAMESPACE}/pods/{name}", missing_ok=True)


def delete(name: str) -> None:
    api.call("DELETE", f"{IN_NAMESPACE}/pods/{name}?gracePeriodSeconds=1")
    wait_until(f"{name} to go", lambda: not get(name))


def is_explained(name: str, words: str) -> bool:
    events = api.call("GET", f"{IN_NAMESPACE}/events?fieldSelector=involvedObject.name={name}")
    texts = json.dumps(get(name)["status"]), json.dumps(events)
    return all(words in text and "Fix: " in text for text in texts)


def missing_library() -> Fault:
    run(berth, "image", "import", "lacking.tar")
    yield "needs libpart.so", {}
    run(berth, "image", "import", "whole.tar")


def missing_image() -> Fault:
    run(berth, "image", "remove", "localhost/app:test")
    yield "is not present", {"imagePullPolicy": "Never"}
    run(berth, "image", "import", "whole.tar")


def missing_config_map() -> Fault:
    name = f"settings-{time.monotonic_ns()}"
    yield "not found", {"envFrom": [{"configMapRef": {"name": name}}]}
    api.call("POST", f"{IN_NAMESPACE}/configmaps", {"metadata": {"name": name}})


def missing_host_path() -> Fault:
    path = Path(tempfile.mkdtemp(), "data")
    volume = {"name": "data", "hostPath": {"path": str(path), "type": "Directory"}}
    mount = {"name": "data", "mountPath": "/data"}
    yield "is not a directory", {"volumes": [volume], "volumeMounts": [mount]}
    path.mkdir()


def host_port_taken() -> Fault:
    with socket.create_server(("", 8080)):
        yield f"(pid {os.getpid()})", {"ports": [{"containerPort": 80, "hostPort": 8080}]}


def address_range_full() -> Fault:
    create("holder", {})
    wait_until("the holder", lambda: is_ready(get("holder")))
    yield "no free pod address", {}
    delete("holder")


def folder_cannot_back_an_overlay() -> Fault:
    options = ",".join(f"{part}dir={tempfile.mkdtemp()}" for part in ("lower", "upper", "work"))
    run("mount", "-t", "overlay", "-o", options, "overlay", CONTAINERS)
    yield "cannot back the overlay", {}
    run("umount", "--lazy", CONTAINERS)


def measure(fault: Callable[[], Fault], number: int) -> tuple[float, float]:
    name = f"{fault.__name__.replace('_', '-')}-{number}"
    with contextmanager(fault)() as (words, container):
        began = time.monotonic()
        create(name, container)
        wait_until(f"{name} to be explained", lambda: is_explained(name, words))
        explained = time.monotonic() - began
        # Past the first, quick retries, and then to a different point of the slow ones' cycle.
        time.sleep(2 + number / rounds)
    began = time.monotonic()
    wait_until(f"{name} to recover", lambda: is_ready(get(name)))
    recovered = time.monotonic() - began
    delete(name)
    return explained, recovered


def main() -> int:
    print(f"{f'Median and worst of {rounds}, in ms':34}{'explained':>16}{'recovered':>16}")
    worst = 0.0
    for fault in (
        missing_library,
        missing_image,
        missing_config_map,
        missing_host_path,
        host_port_taken,
        address_range_full,
        folder_cannot_back_an_overlay,
    ):
        samples = [measure(fault, number) for number in range(rounds)]
        times = [summary(list(column)) for column in zip(*samples, strict=True)]
        cells = "".join(f"{each['p50_ms']:9.0f}{each['max_ms']:7.0f}" for each in times)
        print(f"{fault.__name__.replace('_', ' '):34}{cells}", flush=True)
        worst = max(worst, *(each["max_ms"] for each in times))
    print(f"The worst is {worst:.0f} ms, and the target {TARGET_MS} ms.")
    return int(worst > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
