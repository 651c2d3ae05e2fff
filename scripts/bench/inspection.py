#!/usr/bin/env python3
"""Measures `kerf check` beside glibc and Valgrind, and `kerf run --collect` beside Boehm's collector."""

import argparse
import json
import tempfile
from functools import partial
from statistics import geometric_mean

from inputs import inputs
from results import Cell
from sampling import race, timed
from toolchain import WORKLOADS, compiled, output_of
from tools import KERF, chosen_scripts, parser_for

# Some of the programs leak.
PREFIXES = {
    "glibc": [],
    "kerf": ["sh", "-c", '"$@" || [ $? = 23 ]', "sh", KERF, "check", "--"],
    "valgrind": ["valgrind", "--trace-children=yes"],
}


def show(name: str, commands: dict[str, list[str]], runs: int) -> dict[str, Cell]:
    (row,) = race("", name, {who: partial(timed, command) for who, command in commands.items()}, runs)
    cells = (f"{who} {cell.value / 1000:6.2f} s {cell.peak_mib:4.0f} MiB" for who, cell in row.cells.items())
    print(f"{name:14}", *cells, sep="   ", flush=True)
    return row.cells


def programs(options: argparse.Namespace) -> None:
    prefixes = {who: words for who, words in PREFIXES.items() if who != "valgrind" or options.valgrind}
    environment = ["env", f"DATA={options.data or inputs(1)}"]
    rows = []
    for script in chosen_scripts(options):
        commands = {who: [*environment, *words, "bash", str(script)] for who, words in prefixes.items()}
        rows.append(show(script.stem, commands, options.runs))
    for who in list(prefixes)[1:]:
        time = geometric_mean(row[who].value / row["glibc"].value for row in rows)
        memory = geometric_mean((row[who].peak_mib or 0) / (row["glibc"].peak_mib or 0) for row in rows)
        print(f"{who}: {time:.2f} times glibc's time, {memory:.2f} times its memory")


def scan_seconds(shape: str, blocks: int) -> float:
    with tempfile.NamedTemporaryFile() as report:
        output_of(KERF, "check", "--json", report.name, compiled(WORKLOADS / "heaps.c"), shape, str(blocks))
        return float(json.load(report)["summary"]["scan_seconds"])


def scan(options: argparse.Namespace) -> None:
    for shape in ("list", "tree"):
        few, many = (min(scan_seconds(shape, blocks) for _ in range(options.runs)) for blocks in (10**6, 10**7))
        print(f"{shape}: 1 million blocks {few:.3f} s, 10 million {many:.3f} s, {many / few:.1f} times as long")


def collect(options: argparse.Namespace) -> None:
    source = WORKLOADS / "leaky.c"
    for largest in options.only or ("128", "4096"):
        commands = {
            "kerf": [KERF, "run", "--collect", compiled(source), largest],
            "boehm": [compiled(source, "-DBOEHM", "-lgc"), largest],
        }
        show(f"16-{largest} B", commands, options.runs)


def main() -> None:
    suites = {suite.__name__: suite for suite in (programs, scan, collect)}
    parser = parser_for(__doc__, suites, runs=3)
    parser.add_argument("--valgrind", action="store_true", help="time Valgrind too, which takes minutes")
    options = parser.parse_args()
    suites[options.suite](options)


main()
