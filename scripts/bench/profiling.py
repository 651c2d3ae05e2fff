#!/usr/bin/env python3
"""Measures `kerf profile`: its cost, exact mode's beside heaptrack, and how close its samples come."""

import json
import os
import random
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from inputs import inputs
from sampling import timed
from toolchain import require
from tools import KERF, chosen_scripts, parser_for

TOP_SITES = 5
FRAMES_OF_A_SITE = 4

Sites = Counter[tuple[str, ...]]


def slowdowns(script: Path, runs: int, others: dict[str, list[str]]) -> str:
    """Each is the median of its ratios to `kerf run` within a round, which cancels slow drift."""
    prefixes = {"run": [KERF, "run"], **others}
    rounds = [
        {
            who: timed([*prefixes[who], str(script)]).figures["", "ms"]
            for who in random.sample(list(prefixes), len(prefixes))
        }
        for _ in range(runs)
    ]
    ratios = (f"{who} {median(times[who] / times['run'] for times in rounds):.3f}x" for who in others)
    return "   ".join([f"run {median(times['run'] for times in rounds):4.0f} ms", *ratios])


def cost(script: Path, runs: int, _: Path) -> str:
    return slowdowns(script, runs, {"profile": [KERF, "profile"]})


def exact(script: Path, runs: int, scratch: Path) -> str:
    require("heaptrack", "heaptrack")
    # heaptrack follows neither `exec` nor `fork`, so it goes in front of the process that does the work.
    text = script.read_text().replace("\nexec /usr/bin/g++ ", "\n/usr/bin/g++ ${RECORDER:+-wrapper ${RECORDER// /,}} ")
    wrapped = scratch / script.name
    wrapped.write_text(text.replace("\nexec ", "\nexec $RECORDER "))
    wrapped.chmod(0o755)
    recorder = f"RECORDER=heaptrack --raw -o {scratch}/heaptrack"
    return slowdowns(wrapped, runs, {"exact": [KERF, "profile", "--exact"], "heaptrack": ["env", recorder]})


def sites(script: Path, scratch: Path, *options: str) -> dict[str, Sites]:
    timed([KERF, "profile", *options, "--json", str(scratch / "profile"), str(script)])
    profile = json.loads((scratch / "profile").read_text())
    found: dict[str, Sites] = {"allocated": Counter(), "peak": Counter()}
    for site in (site for process in profile["processes"] for site in process["sites"]):
        frames = (profile["frames"][frame] for frame in profile["stacks"][site["stack"]])
        names = tuple(frame["name"] for frame in frames if not frame["runtime"])[:FRAMES_OF_A_SITE]
        for measure, totals in found.items():
            totals[names] += site[measure]["bytes"]
    return found


def accuracy(script: Path, runs: int, scratch: Path) -> str:
    sampled = [sites(script, scratch) for _ in range(runs)]
    cells = []
    for measure, truth in sites(script, scratch, "--exact").items():
        top = [(site, size) for site, size in truth.most_common(TOP_SITES) if size >= truth.total() / 100]
        errors = [abs(run[measure][site] / size - 1) for site, size in top for run in sampled]
        close = sum(error <= 0.1 for error in errors)
        cells.append(
            f"{measure}: median {median(errors):.1%}, worst {max(errors):.1%}, {close}/{len(errors)} within 10%"
        )
    return "   ".join(cells)


def main() -> None:
    suites = {suite.__name__: suite for suite in (cost, exact, accuracy)}
    options = parser_for(__doc__, suites, runs=5).parse_args()
    os.environ["DATA"] = str(options.data or inputs(1))
    with tempfile.TemporaryDirectory() as scratch:
        for script in chosen_scripts(options):
            print(f"{script.stem:14}{suites[options.suite](script, options.runs, Path(scratch))}", flush=True)


main()
