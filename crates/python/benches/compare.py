"""Compare latchwork with sqlite3, diskcache and lmdb, and write the table into docs/performance.md."""

import argparse
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import large
from runs import AuditError, Contents, audit, make_contents, time_gets, time_puts
from stores import STORES, Latchwork, Store

ROOT = Path(__file__).resolve().parents[3]
BEGIN, END = "<!-- python:table -->", "<!-- /python:table -->"


@dataclass(frozen=True)
class Workload:
    title: str
    writes: bool
    durable: bool = True
    in_snapshot: bool = False


WORKLOADS = [
    Workload("Durable put", writes=True),
    Workload("Relaxed put", writes=True, durable=False),
    Workload("Get", writes=False),
    Workload("Get, in a kept snapshot", writes=False, in_snapshot=True),
]

Rates = dict[tuple[Workload, int], dict[type[Store], list[float]]]
"""For each workload and count of processes, each store's operations a second in each run."""


def parse_arguments() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    def counts(text: str) -> list[int]:
        return [count(part) for part in text.split(",")]

    parser = argparse.ArgumentParser(
        "scripts/test-python bench",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--processes", type=counts, default="8,64", help="how many work at once")
    parser.add_argument("--seconds", type=float, default=0.8, help="the length of each run")
    parser.add_argument("--repeats", type=count, default=3, help="the runs that a figure is the median of")
    parser.add_argument("--keys", type=count, default=50_000, help="how many each store holds")
    parser.add_argument(
        "--dir", type=Path, default=ROOT / "target", help="a directory on the disk to measure"
    )
    parser.add_argument(
        "--page", type=Path, default=ROOT / "docs/performance.md", help="where the table goes"
    )
    parser.add_argument("--no-save", action="store_true", help="only print the table")
    parser.add_argument("--only-large", action="store_true", help="only 10 MB gets; implies --no-save")
    arguments = parser.parse_args()
    arguments.no_save |= arguments.only_large
    if not 0 < arguments.seconds < 3600:
        parser.error("--seconds must be above 0 and below 3600")
    if arguments.keys < max(arguments.processes):
        parser.error("--keys must be at least --processes")
    if not arguments.dir.is_dir():
        parser.error(f"--dir {arguments.dir} is not a directory")
    if not arguments.no_save and not (arguments.page.is_file() and split(arguments.page)):
        parser.error(f"{arguments.page} lacks the lines {BEGIN} and {END}; add them, or give --no-save")
    return arguments


def split(page: Path) -> tuple[str, str] | None:
    """The text before the table's markers, and after them."""
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    return (before, after) if found else None


def measure(directory: Path, arguments: argparse.Namespace) -> Rates:
    contents: dict[type[Store], Contents] = {}
    for kind in STORES:
        (directory / kind.name).mkdir()
        contents[kind] = make_contents(arguments.keys)
        with kind(directory / kind.name, True).connect() as connection:
            connection.load(contents[kind])

    rates: Rates = defaultdict(lambda: defaultdict(list))
    for repeat in range(arguments.repeats):
        # The stores take turns, and a different one goes first in each round.
        first = repeat % len(STORES)
        for workload, processes, kind in [
            (workload, processes, kind)
            for workload in WORKLOADS
            for processes in arguments.processes
            for kind in STORES[first:] + STORES[:first]
            if kind.has_snapshots or not workload.in_snapshot
        ]:
            store = kind(directory / kind.name, workload.durable)
            if workload.writes:
                rate = time_puts(store, contents[kind], processes, arguments.seconds)
                sync_files(store.path)
            else:
                rate = time_gets(store, contents[kind], processes, arguments.seconds, workload.in_snapshot)
            rates[workload, processes][kind].append(rate)
            print(f"{workload.title}, {processes} processes, {kind.name}: {rate:,.0f}/s", file=sys.stderr)

    for kind in STORES:
        audit(kind(directory / kind.name, True), contents[kind])
    return rates


def sync_files(directory: Path) -> None:
    """Keeps what one store left unwritten from slowing the next."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)


def table(rates: Rates) -> str:
    names = " | ".join(kind.name for kind in STORES)
    lines = [
        f"| Operations a second | Processes | {names} | Against the best |",
        "|---|" + "--:|" * (len(STORES) + 2),
    ]
    for (workload, processes), runs in rates.items():
        medians = {kind: statistics.median(runs[kind]) for kind in runs}
        best = max(rate for kind, rate in medians.items() if kind is not Latchwork)
        cells = [f"{float(f'{medians[kind]:.3g}'):,.0f}" if kind in medians else "" for kind in STORES]
        ratio = f"{medians[Latchwork] / best:.2f}x" if best else ""
        lines.append(f"| {workload.title} | {processes} | {' | '.join(cells)} | {ratio} |")
    return "\n".join(lines)


def conditions(arguments: argparse.Namespace) -> str:
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    filesystem = subprocess.check_output(["df", "--output=fstype", arguments.dir], text=True).split()[-1]
    return (
        f"`{shlex.join(['scripts/test-python', 'bench', *sys.argv[1:]])}` on {time.strftime('%Y-%m-%d')}: "
        f"{arguments.keys:,} keys, the median of {arguments.repeats} runs of {arguments.seconds:g} s.\n"
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}, "
        f"Linux {platform.release()}, {filesystem}.\n"
        f"Python {platform.python_version()}, {', '.join(f'{kind.name} {kind.version}' for kind in STORES)}."
    )


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="python-bench-", dir=arguments.dir) as directory:
        try:
            tables = [] if arguments.only_large else [table(measure(Path(directory), arguments))]
            tables.append(large.compare(Path(directory), arguments.seconds, arguments.repeats))
        except AuditError as error:
            sys.exit(f"no figures: {error}")
    report = "\n\n".join([*tables, conditions(arguments)])
    print(report)
    if not arguments.no_save and (around := split(arguments.page)):
        arguments.page.write_text(f"{around[0]}{BEGIN}\n{report}\n{END}{around[1]}")


if __name__ == "__main__":
    main()
