#!/usr/bin/env python3
"""Measures allocators in pairs, and checks that their outputs agree.

    run.py kerf=build/libkerf.so
    run.py patterns kerf=build/libkerf.so old=/tmp/old.so --only trees,server --peers mimalloc
    run.py grid kerf=build/libkerf.so --only '*-32M*' --peers= --runs 3

The first library is paired with each other contender. A cell is the median figure, then the peak MiB, then
for a service the MiB when idle. Below it is the first library's gain over that column, with its confidence
interval. docs/performance.md has the method.
"""

import argparse
import math
import os
import platform
import re
import shlex
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import contenders
from contenders import PEERS, Contender
from ratios import MIN_CONFIDENT_RUNS
from results import BASELINE, GROWTH, Results, Row, scores
from sampling import Trial, measurer, race, race_in_pairs
from suites import SUITES, Settings, Workload
from toolchain import fail, output_of, progress

WORST_SHOWN = 10
COLUMN_WIDTH = 24


def comma_list(text: str) -> list[str]:
    return [item for item in text.split(",") if item]


def match_names(patterns: list[str], names: list[str]) -> set[str]:
    matches = {pattern: {name for name in names if fnmatchcase(name, pattern)} for pattern in patterns}
    reject_unknown("workload", [pattern for pattern, matched in matches.items() if not matched], names)
    return set().union(*matches.values())


def reject_unknown(kind: str, names: list[str], known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        fail(f"no {kind} named {', '.join(unknown)}; choose from {', '.join(known)}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="SUITE|NAME=LIB.so",
        help=f"suites (default: all of {', '.join(SUITES)}) and libraries",
    )
    add("--peers", type=comma_list, default=PEERS, metavar="A,B", help=f"default: {','.join(PEERS)}")
    add("--only", type=comma_list, default=[], metavar="A,B", help="run only these workloads; wildcards work")
    add("--skip", type=comma_list, default=[], metavar="A,B", help="leave out these workloads")
    add("--seed", type=int, default=1, help="of the workloads and the programs' inputs (default: 1)")
    add(
        "--runs",
        type=int,
        help=f"of each workload (default: {MIN_CONFIDENT_RUNS} for most; fewer lower the confidence)",
    )
    add("--length", type=float, default=1.0, help="multiplies the repetitions inside a workload (default: 1)")
    add("--json", type=Path, metavar="FILE", help="save the results, for report.py")
    add("--build-only", action="store_true", help="build the peers, workloads and inputs, and stop")
    options = parser.parse_intermixed_args()
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be at least 1")
    if not (math.isfinite(options.length) and options.length > 0):
        parser.error("--length must be above 0")
    if not 0 <= options.seed < 1 << 64:
        parser.error("--seed must fit in 64 unsigned bits")
    options.libraries = [word.split("=", 1) for word in options.words if "=" in word]
    options.suites = [word for word in options.words if "=" not in word] or list(SUITES)
    reject_unknown("suite", options.suites, list(SUITES))
    reject_unknown("peer", options.peers, PEERS)
    return options


def choose_field(options: argparse.Namespace) -> list[Contender]:
    names = ["glibc", *(name for name, _ in options.libraries), *options.peers]
    for name in names:
        if names.count(name) > 1 or not re.fullmatch(r"\w[\w.+-]*", name):
            fail(f"a contender needs a name of its own, made of letters, digits and ._+-, unlike {name!r}")
    libraries = [contenders.given(name, Path(path)) for name, path in options.libraries]
    return [contenders.glibc(), *libraries, *map(contenders.peer, options.peers)]


def choose_workloads(options: argparse.Namespace) -> list[tuple[str, Workload]]:
    settings = Settings(options.seed, options.length)
    offered = [(suite, workload) for suite in dict.fromkeys(options.suites) for workload in SUITES[suite](settings)]
    names = [workload.name for _, workload in offered]
    selected = match_names(options.only or ["*"], names) - match_names(options.skip, names)
    return [(suite, workload) for suite, workload in offered if workload.name in selected]


def describe_machine() -> str:
    model = re.findall(r"^Model name:\s*(.+)", output_of("env", "LC_ALL=C", "lscpu"), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    huge_pages = re.findall(r"\[(\w+)\]", setting.read_text())[0] if setting.exists() else "absent"
    kernel = platform.release().split("-")[0]
    return (
        f"{' '.join(model[:1])} ({platform.machine()}), {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, "
        f"Linux {kernel}, transparent huge pages: {huge_pages}"
    )


def print_line(title: str, cells: list[object]) -> None:
    print(f"{title:38}" + "".join(f" {cell!s:>{COLUMN_WIDTH}}" for cell in cells), flush=True)


def print_row(row: Row, names: list[str], subject: str) -> None:
    print_line(f"  {row.name} ({row.unit})", [row.cells.get(name, "-") for name in names])
    if subject in row.cells and len(row.cells) > 1 and row.unit != GROWTH:
        gains = {name: row.cells[subject].get_gain_over(cell) for name, cell in row.cells.items() if name != subject}
        print_line(f"    gain of {subject}", [gains.get(name, "") for name in names])


def print_means(rows: list[Row], names: list[str], subject: str) -> None:
    """The subject's geometric means against each column."""
    present = {name for row in rows for name in row.cells} - {subject}
    means = {name: score for name in present if (score := scores(rows, name).get(subject))}
    print_line(f"  mean gain of {subject}", [means[name].gain if name in means else "" for name in names])
    peaks = {name: f"{score.memory:.2f}x" for name, score in means.items() if score.memory}
    if peaks:
        print_line(f"  mean peak memory of {subject}", [peaks.get(name, "") for name in names])


def measure_workload(suite: str, workload: Workload, trials: dict[str, Trial], runs: int, subject: str) -> list[Row]:
    if not workload.run_pair or len(trials) < 2:
        return race(suite, workload.name, trials, runs)
    hub = subject if subject in trials else next(iter(trials))
    return race_in_pairs(suite, workload.name, trials, runs, hub, workload.run_pair)


def print_worst(rows: list[Row], subject: str) -> None:
    leads = sorted((*lead, row.suite, row.name) for row in rows if (lead := row.lead(subject)))
    print(f"\n{subject} against the best other, worst first:")
    for ratio, rival, suite, name in leads[:WORST_SHOWN]:
        print(f"{ratio!s:>{COLUMN_WIDTH}} {rival:10} {suite} {name}")


def main() -> None:
    options = parse_options()
    workloads = choose_workloads(options)
    field = choose_field(options)
    # Everything is built first, so that a missing tool shows at once and no compiler runs between timings.
    plan: dict[str, list[tuple[Workload, dict[str, Trial]]]] = {}
    for suite, workload in workloads:
        trials = {contender.name: trial for contender in field if (trial := workload.prepare(contender))}
        plan.setdefault(suite, []).append((workload, trials))
    measurer()
    if options.build_only:
        return
    versions = {contender.name: contender.version for contender in field}
    # Where the results were saved is no part of how they were made.
    command = re.sub(r" --json[ =]('[^']*'|\S+)", "", shlex.join(["scripts/bench/run.py", *sys.argv[1:]]))
    results = Results(command, describe_machine(), versions, [])
    subject = options.libraries[0][0] if options.libraries else BASELINE
    progress(f"measuring on {results.machine}")
    for suite, races in plan.items():
        began = time.monotonic()
        print()
        print_line(suite, list(versions))
        for workload, trials in races:
            for row in measure_workload(suite, workload, trials, options.runs or workload.runs, subject):
                print_row(row, list(versions), subject)
                results.rows.append(row)
            if options.json:
                results.save(options.json)
        print_means([row for row in results.rows if row.suite == suite], list(versions), subject)
        progress(f"{suite} took {time.monotonic() - began:.0f} s")
    if options.libraries:
        print_worst(results.rows, subject)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
