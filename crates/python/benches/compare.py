"""Compare latchwork with sqlite3, diskcache and lmdb, and write the table into docs/performance.md."""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import large
import page
from runs import AuditError, Contents, audit, make_contents, time_gets, time_puts
from stores import STORES, Latchwork, Store

COMMAND, BLOCK = "bench", "python:table"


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
    def counts(text: str) -> list[int]:
        return [page.count(part) for part in text.split(",")]

    parser = page.make_parser(COMMAND, __doc__)
    parser.add_argument("--processes", type=counts, default="8,64", help="how many work at once")
    parser.add_argument("--keys", type=page.count, default=50_000, help="how many each store holds")
    parser.add_argument("--only-large", action="store_true", help="only 10 MB gets; implies --no-save")
    arguments = parser.parse_args()
    arguments.no_save |= arguments.only_large
    page.check(parser, arguments, BLOCK)
    if arguments.keys < max(arguments.processes):
        parser.error("--keys must be at least --processes")
    return arguments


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
        cells = [page.rounded(medians[kind]) if kind in medians else "" for kind in STORES]
        ratio = f"{medians[Latchwork] / best:.2f}x" if best else ""
        lines.append(f"| {workload.title} | {processes} | {' | '.join(cells)} | {ratio} |")
    return "\n".join(lines)


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="python-bench-", dir=arguments.dir) as directory:
        try:
            tables = [] if arguments.only_large else [table(measure(Path(directory), arguments))]
            tables.append(large.compare(Path(directory), arguments.seconds, arguments.repeats))
        except AuditError as error:
            sys.exit(f"no figures: {error}")
    page.publish(COMMAND, arguments, BLOCK, tables, [f"{kind.name} {kind.version}" for kind in STORES])


if __name__ == "__main__":
    main()
