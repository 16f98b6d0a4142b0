"""What the benchmarks share: their options, and putting a table into a page of the docs."""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

import valkey_server

ROOT = Path(__file__).resolve().parents[3]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"scripts/test-python {command}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--seconds", type=float, default=10, help="the length of each run")
    parser.add_argument("--repeats", type=count, default=3, help="the runs that a figure is the median of")
    parser.add_argument(
        "--dir", type=Path, default=ROOT / "target", help="a directory on the disk to measure"
    )
    parser.add_argument(
        "--page", type=Path, default=ROOT / "docs/performance.md", help="where the table goes"
    )
    parser.add_argument("--no-save", action="store_true", help="only print the table")
    return parser


def check(parser: argparse.ArgumentParser, arguments: argparse.Namespace, block: str) -> None:
    if not 0 < arguments.seconds < 3600:
        parser.error("--seconds must be above 0 and below 3600")
    if not arguments.dir.is_dir():
        parser.error(f"--dir {arguments.dir} is not a directory")
    if not arguments.no_save and not (arguments.page.is_file() and split(arguments.page, block)):
        parser.error(
            f"{arguments.page} lacks <!-- {block} --> or <!-- /{block} -->; add them, or give --no-save"
        )


def parse_with_valkey(
    parser: argparse.ArgumentParser, workloads: Collection[str], block: str
) -> argparse.Namespace:
    """Parses and checks the arguments of a benchmark that has several workloads, and Valkey as a peer."""
    parser.add_argument(
        "--only", choices=workloads, action="append", help="only this workload; implies --no-save"
    )
    parser.add_argument("--no-valkey", action="store_true", help=f"do without {valkey_server.PROGRAM}")
    arguments = parser.parse_args()
    arguments.no_save |= bool(arguments.only)
    check(parser, arguments, block)
    if not arguments.no_valkey and not shutil.which(valkey_server.PROGRAM):
        parser.error(f"{valkey_server.PROGRAM} is not on the PATH; install it, or give --no-valkey")
    return arguments


def split(page: Path, block: str) -> tuple[str, str] | None:
    """The text up to the end of the block's first marker, and from the start of its second."""
    before, begin, rest = page.read_text().partition(f"<!-- {block} -->")
    _, end, after = rest.partition(f"<!-- /{block} -->")
    return (before + begin, end + after) if end else None


def rounded(figure: float) -> str:
    return f"{float(f'{figure:.3g}'):,.0f}"


def publish(
    command: str, arguments: argparse.Namespace, block: str, tables: list[str], versions: list[str]
) -> None:
    """Prints the tables with how they were measured, and unless told not to, puts that in the page."""
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    filesystem = subprocess.check_output(["df", "--output=fstype", arguments.dir], text=True).split()[-1]
    conditions = (
        f"`{shlex.join(['scripts/test-python', command, *sys.argv[1:]])}` on {time.strftime('%Y-%m-%d')}: "
        f"{arguments.keys:,} keys, the median of {arguments.repeats} runs of {arguments.seconds:g} s.\n"
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}, "
        f"Linux {platform.release()}, {filesystem}.\n"
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )
    report = "\n\n".join([*tables, conditions])
    print(report)
    if not arguments.no_save and (around := split(arguments.page, block)):
        arguments.page.write_text(f"{around[0]}\n{report}\n{around[1]}")
