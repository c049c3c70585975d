"""A minimal Kubernetes API client, light enough not to shape a measurement."""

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
from collections.abc import Iterator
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
