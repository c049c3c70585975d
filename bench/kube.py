"""What the benchmarks share: an API client light enough not to shape a measurement."""

import base64
import http.client
import json
import math
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Object = dict[str, Any]

# The API server may have closed a connection that was idle for longer.
KEEP_ALIVE_SECONDS = 20


class Api:
    """The current context of a kubeconfig, with one kept-alive connection for each thread."""

    def __init__(self, kubeconfig: str) -> None:
        view = ["config", "view", "--minify", "--flatten", "--output=json"]
        config = json.loads(subprocess.check_output(["kubectl", "--kubeconfig", kubeconfig, *view]))
        settings = config["clusters"][0]["cluster"] | config["users"][0]["user"]
        self.url = urllib.parse.urlsplit(settings["server"])
        self.tls = tls_context(settings)
        self.local = threading.local()
        self.headers = {"Content-Type": "application/json"}
        if "token" in settings:
            self.headers["Authorization"] = f"Bearer {settings['token']}"

    def call(
        self, method: str, path: str, body: Object | None = None, *, missing_ok: bool = False
    ) -> Object:
        """Return the answer. With `missing_ok`, a missing object is an empty one."""
        if time.monotonic() - getattr(self.local, "used", -math.inf) > KEEP_ALIVE_SECONDS:
            self.local.connection = self.connect(60)
        self.local.used = time.monotonic()
        connection: http.client.HTTPSConnection = self.local.connection
        data = json.dumps(body).encode() if body else None
        connection.request(method, self.url.path.rstrip("/") + path, data, self.headers)
        response = connection.getresponse()
        text = response.read()
        if response.status == http.client.NOT_FOUND and missing_ok:
            return {}
        if response.status >= http.client.MULTIPLE_CHOICES:
            raise RuntimeError(f"{method} {path}: {response.status} {text[:300]!r}")
        answer: Object = json.loads(text)
        return answer

    def watch(self, path: str) -> Iterator[Object]:
        """Open a watch now, and return an iterator over its events."""
        version = self.call("GET", path)["metadata"]["resourceVersion"]
        query = f"?watch=1&timeoutSeconds=3600&resourceVersion={version}"
        connection = self.connect(None)
        connection.request("GET", self.url.path.rstrip("/") + path + query, headers=self.headers)
        return map(json.loads, connection.getresponse())

    def create_namespace(self, name: str) -> None:
        """Return once a pod can start in it."""
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        parts = "serviceaccounts/default", "configmaps/kube-root-ca.crt"
        paths = [f"/api/v1/namespaces/{name}/{part}" for part in parts]
        wait_until(
            "the controllers to fill a namespace",
            lambda: all(self.call("GET", path, missing_ok=True) for path in paths),
        )

    def connect(self, timeout: float | None) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(self.url.netloc, context=self.tls, timeout=timeout)


def tls_context(settings: Object) -> ssl.SSLContext:
    def pem(key: str) -> str:
        return base64.b64decode(settings.get(f"{key}-data", "")).decode()

    context = ssl.create_default_context(cadata=pem("certificate-authority") or None)
    if pem("client-certificate"):
        with tempfile.TemporaryDirectory() as scratch:  # ssl reads a key only from a file
            identity = Path(scratch, "identity.pem")
            identity.write_text(f"{pem('client-certificate')}\n{pem('client-key')}")
            context.load_cert_chain(identity)
    return context


def is_ready(item: Object) -> bool:
    conditions = item.get("status", {}).get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting for {what}")
        time.sleep(0.05)


def summary(seconds: list[float]) -> Object:
    """Nearest-rank percentiles: with under 100 samples, p99 is the maximum."""
    samples = [round(1000 * each, 1) for each in seconds]
    ranks = {"p50_ms": 0.5, "p99_ms": 0.99, "max_ms": 1}
    ordered = sorted(samples)
    percentiles = {key: ordered[math.ceil(rank * len(ordered)) - 1] for key, rank in ranks.items()}
    return {"n": len(samples), **percentiles, "samples_ms": samples}
