#!/usr/bin/env python3
"""Turns figures from a benchmark with a harness of its own into results for report.py.

    outside.py mimalloc-bench figures.csv --like build/bench.json --command '...' --json build/outside.json

The CSV has the columns workload, allocator, seconds and peak_mib, with a line for each run. As in run.py, the
medians count, and each allocator's Nth line for a workload belongs to round N. A peak may be empty.
"""

import argparse
import csv
import math
from collections import defaultdict
from pathlib import Path

from results import BASELINE, Results, Row
from sampling import Sample, rows_from
from toolchain import fail

COLUMNS = ["workload", "allocator", "seconds", "peak_mib"]


def positive(text: str) -> float:
    if not (math.isfinite(number := float(text)) and number > 0):
        raise ValueError(f"{text} is not a number above 0")
    return number


def rows_in(path: Path, suite: str, allocators: list[str]) -> list[Row]:
    samples: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    try:
        lines = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(), restval="")
    except (OSError, UnicodeError) as error:
        fail(f"cannot read {path}: {error}")
    if missing := [column for column in COLUMNS if column not in (lines.fieldnames or [])]:
        fail(f"{path} lacks the columns {', '.join(missing)}")
    for line in lines:
        workload, allocator, seconds, peak = (line[column].strip() for column in COLUMNS)
        try:
            if allocator not in allocators:
                raise ValueError(f"{allocator!r} is none of {', '.join(allocators)}")
            sample = Sample("", {("", "s"): positive(seconds)}, positive(peak) if peak else None)
        except ValueError as error:
            fail(f"{path}, line {lines.line_num}: {error}")
        samples[workload][allocator].append(sample)
    if not samples or any(BASELINE not in runs for runs in samples.values()):
        fail(f"{path} needs a figure for {BASELINE} in every workload")
    return [row for workload, runs in samples.items() for row in rows_from(suite, workload, runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("suite", help="the name to show")
    add("figures", type=Path, metavar="FIGURES.csv")
    add("--like", type=Path, required=True, metavar="FILE", help="results with the same machine and libraries")
    add("--command", required=True, help="what made the figures, to be printed beside them")
    add("--json", type=Path, required=True, metavar="FILE", help="where to save the results")
    options = parser.parse_args()
    like = Results.load(options.like)
    rows = rows_in(options.figures, options.suite, list(like.versions))
    Results(options.command, like.machine, like.versions, rows).save(options.json)


if __name__ == "__main__":
    main()
