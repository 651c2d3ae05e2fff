"""Runs a workload under every contender in rounds, and checks that their outputs agree."""

import os
import random
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from results import GROWTH, Cell, Row
from toolchain import HERE, compiled, fail

FIGURE = re.compile(r"^figure\t(.*)\t(.+)\t(.+)\n", re.MULTILINE)


@dataclass
class Sample:
    output: str
    figures: dict[tuple[str, str], float]  # by label and unit
    peak_mib: float | None = None
    idle_mib: float | None = None


Trial = Callable[[], Sample]
# Runs two trials at once, and returns their samples in the same order.
PairRunner = Callable[[list[Trial]], list[Sample]]


@dataclass(frozen=True)
class Command:
    """A trial that is one process tree, and so can also run in time slices."""

    arguments: list[str]
    preload: str = ""

    def __call__(self) -> Sample:
        return timed(self.arguments, self.preload)


def measurer() -> str:
    return compiled(HERE / "measure.c")


def timed(command: list[str], preload: str = "") -> Sample:
    done = subprocess.run(
        [measurer(), preload, *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=True,
    )
    return parse_sample(Command(command, preload), done.stdout, done.stderr, lambda seconds, _: seconds)


def parse_sample(command: Command, stdout: str, stderr: str, choose_time: Callable[[float, float], float]) -> Sample:
    """Reads the output of measure.c. `choose_time` gets the elapsed and the CPU seconds."""
    *messages, measured = stderr.splitlines()
    seconds, cpu_seconds, peak_kib, status = measured.split()
    if code := os.waitstatus_to_exitcode(int(status)):
        ending = f"exited with status {code}" if code > 0 else f"died of signal {-code}"
        fail("\n".join([f"LD_PRELOAD={command.preload} {shlex.join(command.arguments)} {ending}", *messages]))
    figures = {(label, unit): float(value) for label, value, unit in FIGURE.findall(stdout)}
    figures = figures or {("", "ms"): choose_time(float(seconds), float(cpu_seconds)) * 1000}
    # The peak of a process says nothing about any one of several figures.
    return Sample(FIGURE.sub("", stdout), figures, int(peak_kib) / 1024 if len(figures) == 1 else None)


def instructions_per_call(command: list[str], preload: str) -> float:
    """See workloads/instructions.c for the two dumps."""
    with tempfile.TemporaryDirectory() as folder:
        callgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/dump"]
        calls = int(timed([*callgrind, *command], preload).output)
        busy, idle = (
            int(re.findall(r"^totals: (\d+)", Path(folder, f"dump.{part}").read_text(), re.MULTILINE)[0])
            for part in (1, 2)
        )
    return (busy - idle) / calls


def counted(small: list[str], large: list[str], preload: str) -> Sample:
    before, after = instructions_per_call(small, preload), instructions_per_call(large, preload)
    return Sample("", {("1x", "instr"): before, ("100x", "instr"): after, ("growth", GROWTH): after / before})


def median_if_any(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return median(known) if known else None


def check_outputs_agree(title: str, samples: Iterable[tuple[str, Sample]]) -> None:
    producers = {sample.output: name for name, sample in samples}
    if len(producers) > 1:
        fail(f"{title}: " + " but ".join(f"{name} printed {output[:200]!r}" for output, name in producers.items()))


def race(suite: str, workload: str, trials: dict[str, Trial], runs: int) -> list[Row]:
    """Runs the contenders one after another, in a new order in each round."""
    samples: dict[str, list[Sample]] = {name: [] for name in trials}
    for _ in range(runs):
        for name in random.sample(list(trials), len(trials)):
            samples[name].append(trials[name]())
        check_outputs_agree(
            f"{suite} {workload}", ((name, own[index]) for name, own in samples.items() for index in (0, -1))
        )
    return rows_from(suite, workload, samples)


def race_in_pairs(
    suite: str, workload: str, trials: dict[str, Trial], runs: int, subject: str, run_pair: PairRunner
) -> list[Row]:
    """In each round, runs `subject` together with each of the others."""
    pairs: dict[str, list[dict[str, Sample]]] = {name: [] for name in trials if name != subject}
    for _ in range(runs):
        for other in random.sample(list(pairs), len(pairs)):
            names = random.sample([subject, other], 2)
            pair = dict(zip(names, run_pair([trials[name] for name in names]), strict=True))
            pairs[other].append(pair)
            check_outputs_agree(f"{suite} {workload}", [*pairs[other][0].items(), *pair.items()])

    # Only the ratio within a pair is precise, so every pair is scaled to the subject's median.
    subject_samples = [pair[subject] for own in pairs.values() for pair in own]
    medians = {key: median(sample.figures[key] for sample in subject_samples) for key in subject_samples[0].figures}

    def scale_sample(pair: dict[str, Sample], name: str) -> Sample:
        figures = pair[name].figures.items()
        scaled = {key: value * medians[key] / pair[subject].figures[key] for key, value in figures}
        return replace(pair[name], figures=scaled)

    any_pairs = next(iter(pairs.values()))
    samples = {name: [scale_sample(pair, name) for pair in pairs.get(name, any_pairs)] for name in trials}
    return rows_from(suite, workload, samples)


def rows_from(suite: str, workload: str, samples: dict[str, list[Sample]]) -> list[Row]:
    """A row for each figure, from each contender's samples."""
    rows: dict[tuple[str, str], Row] = {}
    runs = min(map(len, samples.values()), default=0)
    for name, own in samples.items():
        peak = median_if_any(sample.peak_mib for sample in own)
        idle = median_if_any(sample.idle_mib for sample in own)
        for label, unit in own[0].figures:
            values = [sample.figures[label, unit] for sample in own]
            row = rows.setdefault((label, unit), Row(suite, f"{workload} {label}".strip(), unit, runs, {}))
            row.cells[name] = Cell(median(values), peak, idle, values)
    return list(rows.values())
