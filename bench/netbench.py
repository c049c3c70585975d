#!/usr/bin/env python3
"""Time the pod network and Services of the one node that this runs on, and print JSON.

Three pods idle, and this program opens sockets in their network namespaces, so no server or
client in an image shapes a figure. It needs root, and must see the pods' processes.

    throughput  one TCP stream from pod to pod
    change      from just before an EndpointSlice is edited until a new connection from a pod
                reaches the new backend; `spaced` leaves the proxy idle between edits
    addition    the same, for a Service and its EndpointSlice that are both new
    connection  opening and closing a TCP connection through a Service

A shared machine's speed can halve from one minute to the next, which would hide any difference
in the last figure and the first. So each alternates with a control that the node has no part in,
the same on the client's loopback, and is given against that too.
"""

import argparse
import contextlib
import ctypes
import json
import os
import select
import socket
import statistics
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kube import Api, Object, is_ready, summary, wait_until

PORT = 8080
CLONE_NEWNET = 0x40000000
# Longer than kube-proxy's least period between two writes.
SPACING_SECONDS = 1.2
STREAM_SECONDS = 0.25
now = time.monotonic


class Pod:
    """A running pod, with a thread in its network namespace and a socket that listens there."""

    def __init__(self, address: str, marker: str) -> None:
        self.address = address
        self.thread = ThreadPoolExecutor(1, initializer=enter_network, initargs=(marker,))
        self.listener = self.thread.submit(socket.create_server, ("", PORT)).result()


def enter_network(marker: str) -> None:
    """Move this thread to the namespace of the process that has `marker` as an argument."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if marker.encode() in (process / "cmdline").read_bytes().split(b"\0"):
                with (process / "ns/net").open() as namespace:
                    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                        raise OSError(ctypes.get_errno(), "setns")
                return
    raise RuntimeError(f"no process has the argument {marker}")


def start_pod(api: Api, namespace: str, name: str, node: str, image: str) -> Pod:
    marker, core = f"{namespace}-{name}", f"/api/v1/namespaces/{namespace}"
    container = {
        "name": "idle",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", "trap 'exit 0' TERM; sleep 3600 & wait", marker],
    }
    spec = {"nodeName": node, "containers": [container]}
    api.call("POST", f"{core}/pods", {"metadata": {"name": name}, "spec": spec})
    path = f"{core}/pods/{name}"
    wait_until(f"the pod {name}", lambda: is_ready(api.call("GET", path)))
    return Pod(api.call("GET", path)["status"]["podIP"], marker)


def stream(client: Pod, server: Pod) -> float:
    """Gigabits a second."""
    block = bytearray(1 << 20)

    def send() -> None:
        with socket.create_connection((server.address, PORT), timeout=10) as connection:
            connection.settimeout(None)
            data, deadline = bytes(block), now() + STREAM_SECONDS
            while now() < deadline:
                connection.sendall(data)

    sent = client.thread.submit(send)
    if not select.select([server.listener], [], [], 10)[0]:
        raise TimeoutError("the pods cannot reach each other")
    with server.listener.accept()[0] as connection:
        began = now()
        received = sum(iter(lambda: connection.recv_into(block), 0))
        seconds = now() - began
    sent.result()
    return 8e-9 * received / seconds


class Bench:
    def __init__(self, api: Api, namespace: str, options: argparse.Namespace) -> None:
        self.api, self.options = api, options
        self.core = f"/api/v1/namespaces/{namespace}"
        self.slices = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        self.client, *self.backends = (
            start_pod(api, namespace, name, options.node, options.image)
            for name in ("client", "one", "two")
        )
        self.services = 0
        self.address = self.add_service("measured", [self.backends[0].address])
        self.await_backend(self.address)

    def run(self) -> Object:
        client, server = self.client, self.backends[0]
        streams = [(stream(client, server), stream(client, client)) for _ in range(60)]
        result = {
            "throughput": against_control(streams),
            "back_to_back": summary([self.change(0) for _ in range(20)]),
        }
        for count in self.options.services:
            self.fill(count)
            result[f"at_{count}"] = {
                "spaced": summary([self.change(SPACING_SECONDS) for _ in range(11)]),
                "addition": summary([self.addition(SPACING_SECONDS) for _ in range(11)]),
                "connection": self.connections(),
            }
        return result

    def add_service(self, name: str, addresses: list[str]) -> str:
        """Return its address. It has no selector, so no controller is timed."""
        service = {"metadata": {"name": name}, "spec": {"ports": [{"port": PORT}]}}
        created = self.api.call("POST", f"{self.core}/services", service)
        self.api.call("POST", self.slices, endpoint_slice(name, addresses))
        return str(created["spec"]["clusterIP"])

    def fill(self, count: int) -> None:
        """Add Services, with two endpoints each that are never dialled, until there are `count`."""

        def add(index: int) -> None:
            addresses = [
                f"10.244.{100 + 50 * side + index // 250}.{index % 250 + 2}" for side in (0, 1)
            ]
            self.add_service(f"filler-{index}", addresses)

        with ThreadPoolExecutor(8) as clients:
            list(clients.map(add, range(self.services, count)))
        self.services = count
        self.addition(0)  # once this one works, the node has caught up
        time.sleep(5)

    def change(self, pause: float) -> float:
        time.sleep(pause)
        self.backends.reverse()
        edited = endpoint_slice("measured", [self.backends[0].address])
        began = now()
        self.api.call("PUT", f"{self.slices}/measured", edited)
        return self.await_backend(self.address) - began

    def addition(self, pause: float) -> float:
        time.sleep(pause)
        self.services += 1
        began = now()
        address = self.add_service(f"added-{self.services}", [self.backends[0].address])
        return self.await_backend(address) - began

    def await_backend(self, address: str) -> float:
        """Return when a connection to `address` first reached the first of the backends."""

        def dial() -> float:
            deadline = now() + 300
            while self.connect(address, 0.002) is not self.backends[0]:
                if now() > deadline:
                    raise TimeoutError(f"{address} never led to its backend")
                time.sleep(0.0005)
            return now()

        return self.client.thread.submit(dial).result()

    def connect(self, address: str, patience: float) -> Pod | None:
        """On the client's thread: return the pod that a new connection reaches."""
        with socket.socket() as connection:
            # A reset leaves no socket behind in TIME_WAIT.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.setblocking(False)
            connection.connect_ex((address, PORT))
            listeners = {pod.listener: pod for pod in (self.client, *self.backends)}
            for listener in select.select(list(listeners), [], [], patience)[0]:
                listener.accept()[0].close()
                return listeners[listener]
        return None

    def connections(self) -> Object:
        """In microseconds."""

        def once(address: str) -> float:
            began = now()
            if not self.connect(address, 10):
                raise TimeoutError(f"{address} did not answer")
            return 1e6 * (now() - began)

        def pairs() -> list[tuple[float, float]]:
            return [(once(self.address), once(self.client.address)) for _ in range(5000)]

        return against_control(self.client.thread.submit(pairs).result())


def against_control(pairs: list[tuple[float, float]]) -> Object:
    """The medians of the samples, and of each as a percentage of the control that followed it."""
    return {
        "p50": round(statistics.median(sample for sample, _ in pairs), 1),
        "percent": round(statistics.median(100 * sample / control for sample, control in pairs), 1),
    }


def endpoint_slice(service: str, addresses: list[str]) -> Object:
    return {
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": PORT}],
        "endpoints": [{"addresses": [address]} for address in addresses],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", metavar="IMAGE", help="one that holds busybox")
    parser.add_argument("node", metavar="NODE")
    parser.add_argument("--services", type=int, nargs="*", default=[500, 5000], metavar="N")
    options = parser.parse_args()
    api, namespace = Api(os.environ["KUBECONFIG"]), f"netbench-{os.urandom(3).hex()}"
    # It is left for the cluster's end: deleting thousands of Services takes minutes.
    api.create_namespace(namespace)
    print(json.dumps(Bench(api, namespace, options).run()))


if __name__ == "__main__":
    main()
