#!/usr/bin/env python3
"""Time a VM pod from its creation to the guest's first HTTP answer, in turn with bare QEMU booting
the same disk, and weigh what berth adds for each VM. Run it on the node.
"""

import argparse
import contextlib
import http.client
import json
import os
import queue
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import footprint
from kube import Api, Object, summary, wait_until

NAMESPACE = "vmbench"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
MEBIBYTES = 128
BARE_PORT = 18080
# Short, so that no retransmission's back-off is in the figure.
ATTEMPT_SECONDS = 0.05
PATIENCE_SECONDS = 120
# The devices that a pod's machine has, but with QEMU's own network.
BARE = f"""qemu-system-x86_64 -nodefaults -machine q35,sata=off,smbus=off,vmport=off -m {MEBIBYTES}
    -display none -serial null -snapshot -device VGA,vgamem_mb=4 -device virtio-rng-pci
    -device pvpanic -device virtio-scsi-pci -device scsi-hd,drive=root,bootindex=1
    -device scsi-cd,drive=seed
    -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{BARE_PORT}-:80
    -device virtio-net-pci,netdev=net,romfile=""".split()


def await_answer(host: str, port: int) -> float:
    """Return when the first answer came. Attempts overlap: QEMU's own network accepts a connection
    that the guest will never see, and waiting that out would count against bare QEMU."""
    answers: queue.SimpleQueue[float] = queue.SimpleQueue()

    def attempt() -> None:
        connection = http.client.HTTPConnection(host, port, timeout=ATTEMPT_SECONDS)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", "/")
            # Emulated, the answer itself can take longer than an attempt.
            connection.sock.settimeout(4 * ATTEMPT_SECONDS)
            connection.getresponse()
            answers.put(time.monotonic())

    for _ in range(int(PATIENCE_SECONDS / ATTEMPT_SECONDS)):
        threading.Thread(target=attempt).start()
        with contextlib.suppress(queue.Empty):
            return answers.get(timeout=ATTEMPT_SECONDS)
    raise TimeoutError(f"{host}:{port} never answered")


def make_seed(folder: Path) -> Path:
    """A NoCloud seed, since a pod's guest spends time on reading one."""
    (folder / "meta-data").write_text(json.dumps({"local-hostname": "bare"}))
    (folder / "user-data").write_text("#cloud-config\n")
    command = "bsdtar -cf seed.iso --format iso9660 --options volume-id=cidata meta-data user-data"
    subprocess.run(command.split(), cwd=folder, check=True)
    return folder / "seed.iso"


def time_bare(disk: Path, seed: Path, *, kvm: bool) -> float:
    command = [*BARE, *(["-accel", "kvm", "-cpu", "max"] if kvm else ["-accel", "tcg"])]
    for options, file in (("id=root,format=qcow2", disk), ("id=seed,format=raw,readonly=on", seed)):
        command += ["-drive", f"if=none,{options},file={str(file).replace(',', ',,')}"]
    began = time.monotonic()
    with subprocess.Popen(command) as qemu:
        try:
            return await_answer("127.0.0.1", BARE_PORT) - began
        finally:
            qemu.kill()


class Guests:
    def __init__(self, image: str, node: str) -> None:
        self.api = Api(os.environ["KUBECONFIG"])
        self.api.create_namespace(NAMESPACE)
        resources = {"requests": {"memory": f"{MEBIBYTES}Mi"}}
        container = {"name": "vm", "image": image, "resources": resources}
        self.spec = {"runtimeClassName": "vm", "nodeName": node, "containers": [container]}

    def status(self, name: str) -> Object:
        status: Object = self.api.call("GET", f"{PODS}/{name}", missing_ok=True).get("status", {})
        return status

    def boot(self, name: str) -> float:
        began = time.monotonic()
        self.api.call("POST", PODS, {"metadata": {"name": name}, "spec": self.spec})
        wait_until("the pod's address", lambda: "podIP" in self.status(name))
        return await_answer(self.status(name)["podIP"], 80) - began

    def uses_kvm(self, name: str) -> bool:
        return any(each.get("message") == "KVM" for each in self.status(name)["conditions"])

    def delete(self, name: str) -> None:
        self.api.call("DELETE", f"{PODS}/{name}")
        wait_until("the pod to go", lambda: not self.status(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="the disk, as the node has it")
    parser.add_argument("disk", type=Path, help="the same disk, as a qcow2 file")
    parser.add_argument("node")
    parser.add_argument("--boots", type=int, default=41, help="of each kind")
    parser.add_argument("--held", type=int, default=4, help="VMs that run while memory is weighed")
    options = parser.parse_args()
    guests = Guests(options.image, options.node)

    # Before the first VM, so that what only the first one costs is counted too.
    before = footprint.measure(2)["pss_mib"]
    names = [f"held-{index}" for index in range(options.held)]
    for name in names:
        guests.boot(name)
    added = (footprint.measure(2)["pss_mib"] - before) / options.held
    kvm = guests.uses_kvm(names[0])
    for name in names:
        guests.delete(name)

    pod, bare = [], []
    with tempfile.TemporaryDirectory() as folder:
        seed = make_seed(Path(folder))
        for index in range(options.boots):
            bare.append(time_bare(options.disk, seed, kvm=kvm))
            pod.append(guests.boot(f"timed-{index}"))
            guests.delete(f"timed-{index}")
    result = {"kvm": kvm, "pod": summary(pod), "bare": summary(bare), "held": options.held}
    print(json.dumps(result | {"added_mib": round(added, 2)}))


if __name__ == "__main__":
    main()
