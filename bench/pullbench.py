#!/usr/bin/env python3
"""Time how long a node takes to pull and unpack an image from a registry on loopback.

Each image has five gzipped layers of 60 MB, made of this machine's own programs and libraries.
No two share a layer. The time is the one that the node gives in its Pulled event.
"""

import argparse
import gzip
import hashlib
import io
import json
import os
import platform
import re
import socket
import subprocess
import tarfile
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kube import Api, Object, summary, wait_until

REGISTRY = "localhost:5000"
LAYERS, LAYER_BYTES, LARGEST_FILE = 5, 60_000_000, 10_000_000
MEDIA = "application/vnd.oci.image"
IN_NAMESPACE = "/api/v1/namespaces/default"


def files() -> Iterator[Path]:
    yield Path("/bin/busybox")
    for path in sorted(Path("/usr").rglob("*")):
        if path.is_file() and not path.is_symlink() and path.stat().st_size < LARGEST_FILE:
            yield path


def layer(source: Iterator[Path], salt: str) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(salt))
        while buffer.tell() < LAYER_BYTES:
            tar.add(next(source))
    return buffer.getvalue()


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def send(method: str, url: str, data: bytes, kind: str = "application/octet-stream") -> str:
    request = urllib.request.Request(url, data, {"Content-Type": kind}, method=method)
    with urllib.request.urlopen(request) as response:
        return str(response.headers["Location"])


def push(name: str) -> None:
    base = f"http://{REGISTRY}/v2/{name}"

    def blob(kind: str, data: bytes) -> Object:
        send("PUT", f"{send('POST', f'{base}/blobs/uploads/', b'')}&digest={digest(data)}", data)
        return {"mediaType": f"{MEDIA}.{kind}", "digest": digest(data), "size": len(data)}

    source = files()
    tars = [layer(source, f"{name}-{index}") for index in range(LAYERS)]
    cpu = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    root = {"type": "layers", "diff_ids": list(map(digest, tars))}
    config = json.dumps({"os": "linux", "architecture": cpu, "config": {}, "rootfs": root})
    packed = ThreadPoolExecutor().map(lambda tar: gzip.compress(tar, 6), tars)
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", config.encode()),
        "layers": [blob("layer.v1.tar+gzip", data) for data in packed],
    }
    send("PUT", f"{base}/manifests/1", json.dumps(manifest).encode(), f"{MEDIA}.manifest.v1+json")


def pull(api: Api, node: str, name: str) -> float:
    container = {"name": "main", "image": f"{REGISTRY}/{name}:1", "command": ["/bin/busybox"]}
    spec = {"nodeName": node, "restartPolicy": "Never", "containers": [container]}
    api.call("POST", f"{IN_NAMESPACE}/pods", {"metadata": {"name": name}, "spec": spec})
    path = f"{IN_NAMESPACE}/events?fieldSelector=involvedObject.name={name},reason=Pulled"
    wait_until(f"{name} to be pulled", lambda: bool(api.call("GET", path)["items"]))
    message = api.call("GET", path)["items"][0]["message"]
    api.call("DELETE", f"{IN_NAMESPACE}/pods/{name}")
    took = re.search(r" in ([\d.]+)(m?s)", message)
    if not took:
        raise RuntimeError(f"no time in {message!r}")
    return float(took[1]) / (1000 if took[2] == "ms" else 1)


def is_listening() -> bool:
    host, port = REGISTRY.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("node")
    parser.add_argument("folder", type=Path, help="keeps the images, for the next node")
    parser.add_argument("--pulls", type=int, default=3)
    options = parser.parse_args()

    is_new = not options.folder.exists()
    options.folder.mkdir(exist_ok=True)
    storage = {"filesystem": {"rootdirectory": str(options.folder)}}
    config = options.folder / "config.yml"
    config.write_text(json.dumps({"version": 0.1, "http": {"addr": REGISTRY}, "storage": storage}))
    quiet = subprocess.DEVNULL
    registry = subprocess.Popen(["docker-registry", "serve", config], stdout=quiet, stderr=quiet)
    try:
        wait_until("the registry", is_listening)
        api, seconds = Api(os.environ["KUBECONFIG"]), []
        for name in (f"pull-{index}" for index in range(options.pulls)):
            if is_new:
                push(name)
            os.sync()
            seconds.append(pull(api, options.node, name))
        print(json.dumps(summary(seconds)))
    finally:
        registry.kill()


if __name__ == "__main__":
    main()
