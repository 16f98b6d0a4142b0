"""Compare the cache and the queue with diskcache and Valkey, and write the table into the docs."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import diskcache

import caches
import latchwork
import page
import queues
import valkey_server
from runs import AuditError

COMMAND, BLOCK = "bench-structures", "python:structures"
SHALLOW = 100

FORMATS: dict[str, Callable[[float], str]] = {
    "rate": page.rounded,
    "share": lambda share: f"{share:.2%}",
    "time": lambda seconds: f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f} µs",
    "count": lambda count: f"{count:.2f}",
}

Row = tuple[str, str]
"""A title, and one of the formats."""


def parse_arguments() -> argparse.Namespace:
    parser = page.make_parser(COMMAND, __doc__)
    parser.add_argument(
        "--keys", type=page.count, default=100_000, help="how many are read through the cache"
    )
    parser.add_argument("--consumers", type=page.count, default=512, help="how many sleep on the queue")
    parser.add_argument("--depth", type=page.count, default=1_000_000, help="the jobs in a deep queue")
    arguments = page.parse_with_valkey(parser, WORKLOADS, BLOCK)
    if arguments.keys < 1000:
        parser.error("--keys must be at least 1000")
    return arguments


def read_through(name: str, path: Path, arguments: argparse.Namespace) -> Iterator[tuple[Row, float]]:
    rate, hit_rate = caches.measure(name, path / "cache", arguments.keys, arguments.seconds)
    yield (f"Cache: reads a second, {caches.PROCESSES} processes", "rate"), rate
    yield ("Cache: hit rate", "share"), hit_rate


def work_off(name: str, path: Path, arguments: argparse.Namespace) -> Iterator[tuple[Row, float]]:
    if name in queues.QUEUES:
        rate = queues.measure_rate(name, path / "queue", arguments.seconds)
        yield (f"Queue: durable jobs a second, {queues.PROCESSES} processes", "rate"), rate


def wake(name: str, path: Path, arguments: argparse.Namespace) -> Iterator[tuple[Row, float]]:
    for kind in ["durable", "relaxed"] if name in queues.QUEUES else []:
        found = queues.measure_waking(
            name, path / kind, kind == "durable", arguments.consumers, arguments.seconds
        )
        idle = f"{arguments.consumers:,} idle consumers"
        yield (f"{idle}: median time for a {kind} push to reach one", "time"), found.median
        if kind == "relaxed":
            yield (f"{idle}: wake-ups for each job", "count"), found.sleeps_per_job
            yield (f"{idle}: share of one core, all together", "share"), found.idle_share


def claim(name: str, path: Path, arguments: argparse.Namespace) -> Iterator[tuple[Row, float]]:
    depths = [(SHALLOW, 0), (arguments.depth, 0), (SHALLOW, arguments.depth)] if name == "latchwork" else []
    for index, (ready, delayed) in enumerate(depths):
        mean = queues.measure_claim(path / str(index), ready, delayed, arguments.seconds)
        yield (
            (
                f"A claim, with {ready:,} jobs ready" + (f" and {delayed:,} delayed" if delayed else ""),
                "time",
            ),
            mean,
        )


def kill(name: str, path: Path, arguments: argparse.Namespace) -> Iterator[tuple[Row, float]]:
    if name == "latchwork":
        longest = queues.measure_return(path / "queue", arguments.seconds)
        yield ("A killed consumer's job reaches another: longest time", "time"), longest


WORKLOADS = {"cache": read_through, "queue": work_off, "wake": wake, "claim": claim, "kill": kill}


def compare(names: list[str], arguments: argparse.Namespace) -> str:
    runs: dict[Row, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for repeat in range(arguments.repeats):
        # The stores take turns, and a different one goes first in each round.
        first = repeat % len(names)
        for workload in arguments.only or WORKLOADS:
            for name in names[first:] + names[:first]:
                with tempfile.TemporaryDirectory(prefix="python-bench-", dir=arguments.dir) as directory:
                    for row, figure in WORKLOADS[workload](name, Path(directory), arguments):
                        runs[row][name].append(figure)
                        print(f"{row[0]}, {name}: {FORMATS[row[1]](figure)}", file=sys.stderr)
    lines = [f"| | {' | '.join(names)} | Ratios |", "|---|" + "--:|" * (len(names) + 1)]
    for (title, kind), figures in runs.items():
        medians = {name: statistics.median(figures[name]) for name in names if name in figures}
        cells = [FORMATS[kind](medians[name]) if name in medians else "" for name in names]
        ours, *peers = medians.values()
        ratios = ", ".join(f"{ours / peer:.1f}x" for peer in peers if kind == "rate")
        lines.append(f"| {title} | {' | '.join(cells)} | {ratios} |")
    return "\n".join(lines)


def main() -> None:
    arguments = parse_arguments()
    versions = {"latchwork": latchwork.__version__, "diskcache": diskcache.__version__}
    if not arguments.no_valkey:
        versions["Valkey"] = valkey_server.version()
    try:
        table = compare(list(versions), arguments)
    except AuditError as error:
        sys.exit(f"no figures: {error}")
    page.publish(COMMAND, arguments, BLOCK, [table], [" ".join(pair) for pair in versions.items()])


if __name__ == "__main__":
    main()
