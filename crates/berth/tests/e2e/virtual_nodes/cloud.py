#!/usr/bin/env python3
"""An OpenStack cloud on loopback, in the current folder, until it is killed.

Keystone and Zun's API service are the real ones, on SQLite. Neutron is a table of one network.
Zun's scheduler and compute agent are `Compute`, which writes states and runs nothing.
The file `ready` appears once the user `demo` can log in to the project `demo`.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl
from wsgiref.simple_server import make_server

Object = dict[str, Any]
Start = Callable[..., object]
Body = Iterable[bytes]
App = Callable[[Object, Start], Body]

KEYSTONE, ZUN, NEUTRON = (f"http://127.0.0.1:{port}" for port in (5000, 9517, 9696))
NETWORK = "5d0f3f6e-6a55-4d0c-9d5e-0c2b6f1a7e11"
PASSWORD = 'p@ss "w0rd" $HOME'
HERE = Path.cwd()

KEYSTONE_CONF = f"""
[DEFAULT]
log_file = {HERE}/keystone.log
[database]
connection = sqlite:///{HERE}/keystone.db
[fernet_tokens]
key_repository = {HERE}/keys
[fernet_receipts]
key_repository = {HERE}/keys
[identity]
password_hash_rounds = 4
[token]
expiration = 20
"""

# Pages of two, so that any test with three capsules needs the next page.
ZUN_CONF = f"""
[DEFAULT]
transport_url = fake://
log_file = {HERE}/zun.log
[api]
api_paste_config = {sys.prefix}/etc/zun/api-paste.ini
max_limit = 2
enable_image_validation = false
[database]
connection = sqlite:///{HERE}/zun.db
[keystone_authtoken]
www_authenticate_uri = {KEYSTONE}
auth_url = {KEYSTONE}/v3
interface = public
auth_type = password
username = admin
password = admin
project_name = admin
user_domain_id = default
project_domain_id = default
"""


def serve(url: str, app: App) -> None:
    make_server("127.0.0.1", int(url.rpartition(":")[2]), app).serve_forever()


def answer(start: Start, status: str, body: Object) -> Body:
    start(status, [("Content-Type", "application/json")])
    return [json.dumps(body).encode()]


def keystone() -> None:
    Path("keystone.conf").write_text(KEYSTONE_CONF)
    Path("keys").mkdir(mode=0o700)
    manage = [f"{sys.prefix}/bin/keystone-manage", "--config-file=keystone.conf"]
    place = f"--bootstrap-public-url={KEYSTONE}/v3 --bootstrap-region-id=one"
    for step in (
        "db_sync",
        "fernet_setup --keystone-user=root --keystone-group=root",
        f"bootstrap --bootstrap-password=admin {place}",
    ):
        subprocess.run(manage + step.split(), check=True)
    os.environ["OS_KEYSTONE_CONFIG_FILES"] = str(HERE / "keystone.conf")
    del sys.argv[1:]
    serve(KEYSTONE, import_module("keystone.wsgi.api").application)


def session(user: str, password: str) -> Any:
    login = import_module("keystoneauth1.identity.v3").Password(
        f"{KEYSTONE}/v3",
        username=user,
        password=password,
        project_name=user,
        user_domain_id="default",
        project_domain_id="default",
    )
    return import_module("keystoneauth1.session").Session(login, connect_retries=12)


def fill_keystone() -> None:
    admin = session("admin", "admin")

    def create(kind: str, **fields: str) -> str:
        made = admin.post(f"{KEYSTONE}/v3/{kind}s", json={kind: fields})
        return str(made.json()[kind]["id"])

    for kind, url in (("container", f"{ZUN}/v1"), ("network", NEUTRON)):
        service = create("service", type=kind)
        create(
            "endpoint", service_id=service, interface="public", url=url, region_id="one"
        )
    project = create("project", name="demo", domain_id="default")
    user = create("user", name="demo", password=PASSWORD, domain_id="default")
    role = admin.get(f"{KEYSTONE}/v3/roles?name=member").json()["roles"][0]["id"]
    admin.put(f"{KEYSTONE}/v3/projects/{project}/users/{user}/roles/{role}")
    made = session("demo", PASSWORD).post(
        f"{KEYSTONE}/v3/users/{user}/application_credentials",
        json={"application_credential": {"name": "berth"}},
    )
    Path("credential.json").write_text(
        json.dumps(made.json()["application_credential"])
    )


def neutron(request: Object, start: Start) -> Body:
    network = {"id": NETWORK, "name": "private", "created_at": "2025-01-01T00:00:00Z"}
    subnet = {"name": "capsules", "network_id": NETWORK, "cidr": "10.96.8.0/24"}
    kind = request["PATH_INFO"].rpartition("/")[2]
    return answer(
        start, "200 OK", {kind: [{"networks": network, "subnets": subnet}[kind]]}
    )


class Compute:
    """A capsule's first image says what becomes of it.

    Like Zun's agent, it writes states once, at the start. They are the `cri` driver's,
    but for the image `exit-N`: the `docker` driver sees a container that ends at once.
    """

    def __init__(self) -> None:
        self.made = 0
        self.doomed: list[tuple[float, Any, Any]] = []

    def select_destinations(self, *_: object) -> list[Object]:
        return [{"host": "compute", "limits": {}}]

    def container_create(
        self, context: Any, host: str, capsule: Any, *_: object
    ) -> None:
        self.made += 1
        if capsule.containers[0].image == "unpluggable":
            capsule.status = "Error"
            capsule.status_reason = (
                "No 'zun.vif_translators' driver found, looking for 'bridge'"
            )
        else:
            capsule.host, capsule.status = host, "Running"
            capsule.addresses = {
                NETWORK: [{"addr": f"10.96.8.{self.made}", "version": 4}]
            }
            for container in capsule.init_containers:
                put(container, "Stopped")
            for container in capsule.containers:
                if code := container.image.partition("exit-")[2]:
                    put(container, "Stopped", f"Exited({code}) 1 seconds ago ")
                else:
                    put(container, "Running")
        capsule.save(context)

    def container_delete(self, context: Any, capsule: Any) -> None:
        self.doomed.append((time.monotonic() + 1, context, capsule))

    def finish_deletions(self) -> None:
        while self.doomed and self.doomed[0][0] < time.monotonic():
            _, context, capsule = self.doomed.pop(0)
            for each in (*capsule.containers, *capsule.init_containers, capsule):
                each.destroy(context)


def put(container: Any, status: str, detail: str | None = None) -> None:
    container.status, container.status_detail = status, detail
    container.save()


class Front:
    """Stands before Zun, and takes the tests' orders at /test/ORDER."""

    def __init__(self, zun: App, compute: Compute) -> None:
        self.zun, self.compute = zun, compute
        self.objects = import_module("zun.objects")
        self.admin = import_module("zun.common.context").get_admin_context(
            all_projects=True
        )
        self.failures: Object = {}
        self.tokens: set[str] = set()
        self.refused = 0

    def __call__(self, request: Object, start: Start) -> Body:
        self.compute.finish_deletions()
        if request["PATH_INFO"].startswith("/test/"):
            order = getattr(self, request["PATH_INFO"].removeprefix("/test/"))
            return answer(
                start, "200 OK", order(**dict(parse_qsl(request["QUERY_STRING"])))
            )
        self.tokens.add(request.get("HTTP_X_AUTH_TOKEN", ""))
        if failures := self.failures.get(request["REQUEST_METHOD"]):
            status = failures.pop()
            # A gateway gives up, and Zun goes on.
            if status == "504":
                list(self.zun(request, lambda *_: None))
            return answer(start, f"{status} Ordered", {})

        def count(status: str, *rest: object) -> object:
            self.refused += status.startswith("401")
            return start(status, *rest)

        return self.zun(request, count)

    def fail(self, method: str, status: str, times: str) -> Object:
        self.failures[method] = [status] * int(times)
        return {}

    def lose(self, capsule: str) -> Object:
        found = self.objects.Capsule.get_by_uuid(self.admin, capsule)
        self.compute.container_delete(self.admin, found)
        return {}

    def plant(self, labels: str) -> Object:
        spec = {"containers": [{"image": "busybox"}]}
        metadata = {"name": "planted", "labels": json.loads(labels)}
        body = {"template": {"kind": "capsule", "metadata": metadata, "spec": spec}}
        post = session("demo", PASSWORD).post
        threading.Thread(target=lambda: post(f"{ZUN}/v1/capsules/", json=body)).start()
        return {}

    def state(self) -> Object:
        """What Zun has stored."""
        kept = (
            "image command environment workdir cpu memory exposed_ports restart_policy"
        )

        def show(containers: list[Any]) -> list[Object]:
            return [
                {key: getattr(each, key) for key in kept.split()} for each in containers
            ]

        capsules = [
            {key: getattr(each, key) for key in ("uuid", "name", "labels", "addresses")}
            | {"containers": show(each.containers), "init": show(each.init_containers)}
            for each in self.objects.Capsule.list(self.admin)
        ]
        counts = {"tokens": len(self.tokens), "refused": self.refused}
        return {"capsules": capsules, "made": self.compute.made, **counts}


def zun() -> App:
    Path("zun.conf").write_text(ZUN_CONF)
    import_module("zun.common.service").prepare_service(
        ["zun", "--config-file=zun.conf"]
    )
    engine = import_module("sqlalchemy").create_engine(f"sqlite:///{HERE}/zun.db")
    import_module("zun.db.sqlalchemy.models").Base.metadata.create_all(engine)
    compute = Compute()
    api: Any = import_module("zun.compute.api")
    api.rpcapi.API = api.scheduler_client.SchedulerClient = lambda **_: compute
    return Front(import_module("zun.api.app").load_app(), compute)


def main() -> None:
    if sys.argv[1:] == ["keystone"]:
        return keystone()
    subprocess.Popen([sys.executable, __file__, "keystone"])
    front = zun()
    threading.Thread(target=serve, args=(NEUTRON, neutron), daemon=True).start()
    fill_keystone()
    Path("ready").touch()
    serve(ZUN, front)


if __name__ == "__main__":
    main()
