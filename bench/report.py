#!/usr/bin/env python3
"""Join the results for the stock node and berth into one JSON file, and print a table."""

import argparse
import json
import os
import platform
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import chart
from kube import Object

NODES = ("stock", "berth")
VM_SLOWER_PERCENT = 10
VM_ADDED_MIB = 5
CROWDED_RATIO = 1.5


@dataclass(frozen=True)
class Measure:
    label: str
    path: str
    unit: str
    # How many times better than the stock node berth aims to be.
    target: float | None = None
    more_is_better: bool = False

    def read(self, result: Object) -> float | None:
        *groups, key = self.path.split(".")
        for group in groups:
            result = result.get(group, {})
        return result.get(key)


MEASURES = (
    Measure("Create to Ready, median of {serial}", "serial.ready.p50_ms", "ms", 30),
    Measure("Create to Ready, p99", "serial.ready.p99_ms", "ms", 20),
    Measure("Create to first HTTP answer, median", "serial.http.p50_ms", "ms", 15),
    Measure("Delete to gone, median", "serial.gone.p50_ms", "ms", 15),
    Measure("{burst} pods at once, all Ready", "burst.ready.max_ms", "ms", 10),
    Measure("Node memory (PSS), no pods", "idle.pss_mib", "MiB", 10),
    Measure("Node memory (PSS), {burst} pods", "loaded.pss_mib", "MiB", 10),
    Measure("Node CPU, {burst} idle pods", "loaded.cpu_percent", "% of a core", 20),
    Measure("Pull and unpack 300 MB, median", "pull.p50_ms", "ms", 1.5),
    Measure("kill -9 in a burst of 50, restart to all Ready", "last.crash.ms", "ms", 30),
    Measure("Pod to pod, one TCP stream", "network.throughput.p50", "Gbit/s", more_is_better=True),
    Measure(
        "The same, against loopback", "network.throughput.percent", "%", 1, more_is_better=True
    ),
    Measure("Endpoint change to traffic, back to back", "network.back_to_back.p50_ms", "ms", 20),
    *(
        Measure(f"{label}, {count:,} Services", f"network.at_{count}.{key}", unit)
        for label, key, unit in (
            ("Endpoint change to traffic", "spaced.p50_ms", "ms"),
            ("New Service to traffic", "addition.p50_ms", "ms"),
            ("New connection", "connection.p50", "µs"),
            ("New connection against loopback", "connection.percent", "%"),
        )
        for count in (500, 5000)
    ),
)


def ratio(measure: Measure, results: dict[str, Object]) -> float | None:
    stock, berth = (measure.read(results.get(node, {})) for node in NODES)
    if not stock or not berth:
        return None
    return berth / stock if measure.more_is_better else stock / berth


def label(measure: Measure, results: dict[str, Object]) -> str:
    result = next(iter(results.values()))
    parts = "serial", "burst"
    return measure.label.format(
        **{part: result[part]["ready"]["n"] if part in result else 0 for part in parts}
    )


def row(measure: Measure, results: dict[str, Object]) -> list[str]:
    values, times = (measure.read(results.get(node, {})) for node in NODES), ratio(measure, results)
    target = f"{measure.target}x" if measure.target else ""
    if measure.target and times is not None:
        target += ", met" if times >= measure.target else ", missed"
    return [
        label(measure, results),
        *("-" if value is None else f"{value:g} {measure.unit}" for value in values),
        "-" if times is None else f"{times:.{1 if times >= 2 else 2}f}x",
        target,
    ]


def node_rows(results: dict[str, Object]) -> list[list[str]]:
    heading = ["Measure", "Stock node", "berth", "Ratio", "Target"]
    return [heading, *(row(measure, results) for measure in MEASURES)]


def crowd_rows(berth: Object) -> list[list[str]]:
    runs = berth, berth["crowd"]
    counts = [run["burst"]["ready"]["n"] for run in runs]
    totals = {
        ("Time to all Ready", "ms"): [run["burst"]["ready"]["max_ms"] for run in runs],
        ("Time to all gone", "ms"): [run["burst"]["gone"]["max_ms"] for run in runs],
        ("Node memory (PSS) above idle", "KiB"): [
            1024 * (run["loaded"]["pss_mib"] - berth["idle"]["pss_mib"]) for run in runs
        ],
    }
    rows = [["For each pod, on berth", *(f"{count:,} pods" for count in counts), "Ratio", "Target"]]
    for (label, unit), values in totals.items():
        few, many = (value / count for value, count in zip(values, counts, strict=True))
        verdict = f"{CROWDED_RATIO}x at most, {'met' if many <= CROWDED_RATIO * few else 'missed'}"
        rows.append(
            [label, f"{few:.1f} {unit}", f"{many:.1f} {unit}", f"{many / few:.2f}x", verdict]
        )
    return rows


def vm_rows(vm: Object) -> list[list[str]]:
    bare, pod, added = vm["bare"]["p50_ms"], vm["pod"]["p50_ms"], vm["added_mib"]
    slower = 100 * (pod / bare - 1)

    def verdict(value: float, limit: int, unit: str) -> str:
        return f"under {limit}{unit}, {'met' if value < limit else 'missed'}"

    return [
        [f"A VM, {'on KVM' if vm['kvm'] else 'emulated'}", "Bare QEMU", "berth", "Added", "Target"],
        [
            f"Create to first HTTP answer, median of {vm['pod']['n']}",
            *(f"{bare:g} ms", f"{pod:g} ms", f"{slower:+.1f}%"),
            verdict(slower, VM_SLOWER_PERCENT, "%"),
        ],
        [
            f"Node memory (PSS) for each of {vm['held']}",
            *("-", "-", f"{added:g} MiB"),
            verdict(added, VM_ADDED_MIB, " MiB"),
        ],
    ]


def table(rows: list[list[str]]) -> str:
    """Markdown that also lines up in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows)


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} x {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, {platform.freedesktop_os_release()['PRETTY_NAME']}, "
        f"Linux {platform.release()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NODE.json and NODE.version for each node")
    parser.add_argument("output", type=Path, help="where the joined results go")
    options = parser.parse_args()

    results: dict[str, Object] = {}
    for node in NODES:
        if (file := options.folder / f"{node}.json").exists():
            results[node] = json.loads(file.read_text())
            results[node]["versions"]["program"] = file.with_suffix(".version").read_text().strip()
            for part in ("network", "vm", "pull", "crowd", "last"):
                if (more := file.with_suffix(f".{part}")).exists():
                    results[node][part] = json.loads(more.read_text())
    date = datetime.now().astimezone().isoformat(timespec="seconds")
    joined = {"date": date, "machine": machine(), **results}
    options.output.write_text(json.dumps(joined, indent=1) + "\n")

    bars = [
        chart.Bar(label(measure, results), times, measure.target)
        for measure in MEASURES
        if measure.target and "network" not in measure.path and (times := ratio(measure, results))
    ]
    options.output.with_suffix(".svg").write_text(chart.draw(bars))

    print(f"\n{table(node_rows(results))}\n")
    if "crowd" in results.get("berth", {}):
        print(f"{table(crowd_rows(results['berth']))}\n")
    if vm := results.get("berth", {}).get("vm"):
        print(f"{table(vm_rows(vm))}\n")
    print(f"Machine: {machine()}")
    for node, result in results.items():
        line = "{program}; kubelet {kubelet}, {runtime}, API server {api_server}"
        print(f"{node}: {line.format(**result['versions'])}")
    print(f"Every sample: {options.output}, and a chart in {options.output.with_suffix('.svg')}")


if __name__ == "__main__":
    main()
