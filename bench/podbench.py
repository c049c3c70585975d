#!/usr/bin/env python3
"""Time pod start and deletion on any Kubernetes cluster, and print JSON.

IMAGE must hold busybox (sh, httpd and nc). Pods have nodeName preset, so no
scheduler is involved. Every time runs from just before the pod's own request
(for a burst: the first request) until this client sees the result:

    ready   a watch reports the Ready condition
    http    the pod's httpd first answers (needs a route to pod addresses)
    gone    a watch reports the pod deleted (graceful; it exits on SIGTERM)

A kubelet publishes a pod's address late, often together with Ready, so polling
that address would only measure the status update again. With --callback, an
address of this machine that pods can reach, each pod that is started alone
announces itself with one TCP connection and is polled from then on, which shows
when it really serves.

Needs kubectl, to read the kubeconfig, and only Python's standard library.
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import footprint
from kube import Api, Object, is_ready, summary

PORT = 8080
CRASH_PODS = 50
now = time.monotonic


class Milestones:
    """When each pod first reached each milestone."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.times: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self.changed = threading.Condition()

    def mark(self, milestone: str, pod: str) -> bool:
        """Return whether this is the first time."""
        with self.changed:
            first = pod not in self.times[milestone]
            self.times[milestone].setdefault(pod, now())
            self.changed.notify_all()
            return first

    def wait(
        self, milestone: str, pods: list[str], enough: Callable[[Iterator[bool]], bool] = all
    ) -> list[float]:
        with self.changed:
            times = self.times[milestone]
            if not self.changed.wait_for(
                lambda: enough(pod in times for pod in reversed(pods)), self.timeout
            ):
                late = [pod for pod in pods if pod not in times]
                raise TimeoutError(f"{len(late)} pods never reached {milestone!r}: {late[:3]}")
            return [times[pod] for pod in pods if pod in times]


class Bench:
    def __init__(self, api: Api, node: str, options: argparse.Namespace) -> None:
        self.api, self.node, self.options = api, node, options
        self.name = f"podbench-{os.urandom(3).hex()}"
        self.namespace = f"/api/v1/namespaces/{self.name}"
        self.pods = f"{self.namespace}/pods"
        self.milestones = Milestones(options.timeout)
        # One pool for the whole run, so that serial samples reuse the warm-up's connection.
        self.clients = ThreadPoolExecutor(8)
        self.listener = socket.create_server((options.callback, 0)) if options.callback else None

    def open(self) -> None:
        self.api.create_namespace(self.name)
        background(self.follow, self.api.watch(self.pods))
        if self.listener:
            background(self.accept, self.listener)

    def run(self) -> Object:
        options = self.options
        started = ["ready", "http"] if self.listener else ["ready"]
        result: Object = {}
        if options.footprint:
            result["idle"] = footprint.measure(options.footprint)
        self.timed(self.create, [["warm-up"]], started)
        self.timed(self.delete, [["warm-up"]], ["gone"])
        if options.serial:
            batches = [[f"serial-{index}"] for index in range(options.serial)]
            result["serial"] = self.timed(self.create, batches, started)
            result["serial"] |= self.timed(self.delete, batches, ["gone"])
        # A poller for each pod of a burst would take the CPUs from the node.
        self.listener = None
        if options.burst:
            batches = [[f"burst-{index}" for index in range(options.burst)]]
            result["burst"] = self.timed(self.create, batches, ["ready"])
            if options.footprint:
                result["loaded"] = footprint.measure(options.footprint)
            result["burst"] |= self.timed(self.delete, batches, ["gone"])
        if options.kill:
            result["crash"] = self.crash([f"crash-{index}" for index in range(CRASH_PODS)])
        return result

    def crash(self, pods: list[str]) -> Object:
        """Kill the node once the first of `pods` is Ready, and time the rest from its restart."""
        created = self.clients.map(self.create, pods)
        self.milestones.wait("ready", pods, any)
        subprocess.run(self.options.kill, shell=True, check=True)
        list(created)
        time.sleep(1)  # for what it had sent to arrive
        early, began = sum(pod in self.milestones.times["ready"] for pod in pods), now()
        subprocess.run(self.options.restart, shell=True, check=True)
        seconds = max(self.milestones.wait("ready", pods)) - began
        return {"ready_before": early, "ms": round(1000 * seconds, 1)}

    def timed(
        self, action: Callable[[str], None], batches: list[list[str]], milestones: list[str]
    ) -> Object:
        """Apply `action` to the pods of each batch at once, one batch after another."""
        samples: dict[str, list[float]] = {milestone: [] for milestone in milestones}
        for index, batch in enumerate(batches):
            # A kubelet polls its runtime about once a second. Uneven pauses keep serial samples
            # from locking on to one phase of that cycle.
            time.sleep(index * 0.618 % 1)
            began = now()
            list(self.clients.map(action, batch))
            for milestone, seconds in samples.items():
                seconds.extend(at - began for at in self.milestones.wait(milestone, batch))
        return {milestone: summary(seconds) for milestone, seconds in samples.items()}

    def create(self, pod: str) -> None:
        # As PID 1, httpd would ignore SIGTERM and sit out the grace period.
        script = f"trap 'exit 0' TERM; httpd -f -p {PORT} -h /etc & "
        if self.listener:
            address, port = self.listener.getsockname()
            script += f"hostname | nc {address} {port} & "
        container = {
            "name": "web",
            "image": self.options.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", script + "wait"],
        }
        spec = {"nodeName": self.node, "containers": [container]}
        self.api.call("POST", self.pods, {"metadata": {"name": pod}, "spec": spec})

    def delete(self, pod: str) -> None:
        self.api.call("DELETE", f"{self.pods}/{pod}")

    def follow(self, events: Iterator[Object]) -> None:
        for event in events:
            if event["type"] == "ERROR":
                raise RuntimeError(f"the watch failed: {event['object']}")
            pod = event["object"]["metadata"]["name"]
            if event["type"] == "DELETED":
                self.milestones.mark("gone", pod)
            elif is_ready(event["object"]):
                self.milestones.mark("ready", pod)
            if address := event["object"]["status"].get("podIP"):
                self.found(pod, address)

    def accept(self, listener: socket.socket) -> None:
        while True:
            connection, (address, _) = listener.accept()
            connection.settimeout(2)
            # After an error the watch still brings the address, only later.
            with connection, contextlib.suppress(OSError):
                self.found(connection.recv(100).decode().strip(), address)

    def found(self, pod: str, address: str) -> None:
        if self.listener and pod and self.milestones.mark("address", pod):
            background(self.probe, pod, address)

    def probe(self, pod: str, address: str) -> None:
        """Poll until the pod serves its own name, which a reused address cannot fake."""
        deadline = now() + self.options.timeout
        while now() < deadline:
            connection = http.client.HTTPConnection(address, PORT, timeout=1)
            with (
                contextlib.closing(connection),
                contextlib.suppress(OSError, http.client.HTTPException),
            ):
                connection.request("GET", "/hostname")
                if connection.getresponse().read().decode().strip() == pod:
                    self.milestones.mark("http", pod)
                    return
            time.sleep(0.005)


def background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", metavar="IMAGE")
    parser.add_argument("--kubeconfig", default=os.environ.get("KUBECONFIG"))
    parser.add_argument("--node", help="default: the first Ready node")
    parser.add_argument("--serial", type=int, default=20, help="pods started one by one")
    parser.add_argument("--burst", type=int, default=100, help="pods started at once")
    parser.add_argument("--callback", metavar="IP", help="also time the first HTTP answer")
    parser.add_argument(
        "--footprint",
        type=float,
        metavar="SECONDS",
        help="watch the node's processes for this long, with no pods and after the burst",
    )
    parser.add_argument("--kill", metavar="COMMAND", help="kills the node, in a last burst")
    parser.add_argument("--restart", metavar="COMMAND", help="starts it again")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each wait")
    options = parser.parse_args()
    if not options.kubeconfig:
        parser.error("give --kubeconfig or set KUBECONFIG")
    return options


def main() -> None:
    options = parse_options()
    api = Api(options.kubeconfig)
    for node in api.call("GET", "/api/v1/nodes")["items"]:
        if is_ready(node) and options.node in (None, node["metadata"]["name"]):
            break
    else:
        sys.exit("podbench: no such Ready node")
    versions = {
        "api_server": api.call("GET", "/version")["gitVersion"],
        "kubelet": node["status"]["nodeInfo"]["kubeletVersion"],
        "runtime": node["status"]["nodeInfo"]["containerRuntimeVersion"],
    }
    bench = Bench(api, node["metadata"]["name"], options)
    try:
        bench.open()
        print(json.dumps({"versions": versions, **bench.run()}))
    finally:
        api.call("DELETE", bench.namespace, missing_ok=True)


if __name__ == "__main__":
    main()
