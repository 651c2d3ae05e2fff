"""Measured rows, the ratios drawn from them, and the JSON file that keeps them. Less is better in every cell."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

from ratios import Ratio, combine_ratios, estimate_ratio
from toolchain import fail

FORMAT_VERSION = 1
BASELINE = "glibc"
# The unit of a row that is itself a ratio of two other rows, and so stays out of means.
GROWTH = "x"


@dataclass
class Cell:
    value: float
    peak_mib: float | None
    idle_mib: float | None = None
    # The figure in each round. Those of one round are comparable across the row.
    rounds: list[float] = field(default_factory=list)

    def get_gain_over(self, other: "Cell") -> Ratio:
        """How many times better this cell's figure is."""
        if not self.rounds or len(self.rounds) != len(other.rounds):
            return Ratio.without_interval(other.value / self.value)
        return estimate_ratio(theirs / own for own, theirs in zip(self.rounds, other.rounds, strict=True))

    def __str__(self) -> str:
        value = f"{self.value:,.0f}" if self.value >= 99.95 else f"{self.value:#.3g}"
        return " / ".join([value, *(f"{mib:,.0f}" for mib in (self.peak_mib, self.idle_mib) if mib)])


@dataclass
class Row:
    suite: str
    name: str
    unit: str
    runs: int
    cells: dict[str, Cell]

    def lead(self, subject: str) -> tuple[Ratio, str] | None:
        """How many times better `subject` is than the best of the others, and which that is."""
        if subject not in self.cells or self.unit == GROWTH:
            return None
        own = self.cells[subject]
        return min(
            ((own.get_gain_over(cell), name) for name, cell in self.cells.items() if name != subject), default=None
        )


@dataclass
class Score:
    """Geometric means against a baseline: more `gain` is better, and less `memory` at the peak and when `idle`."""

    gain: Ratio
    memory: float | None
    idle: float | None = None

    def __str__(self) -> str:
        return " / ".join([str(self.gain), *(f"{ratio:.2f}x" for ratio in (self.memory, self.idle) if ratio)])


def scores(rows: list[Row], baseline: str = BASELINE) -> dict[str, Score]:
    """Each contender's means over the rows that all of them have, so that the means compare."""
    names = dict.fromkeys(name for row in rows for name in row.cells)
    shared = [row.cells for row in rows if row.cells.keys() == names.keys() and row.unit != GROWTH]

    def mean_ratio(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
        ratios = [own / base for own, base in pairs if own and base]
        return geometric_mean(ratios) if ratios else None

    def score(name: str) -> Score:
        pairs = [(cells[name], cells[baseline]) for cells in shared]
        return Score(
            combine_ratios([own.get_gain_over(base) for own, base in pairs]),
            mean_ratio((own.peak_mib, base.peak_mib) for own, base in pairs),
            mean_ratio((own.idle_mib, base.idle_mib) for own, base in pairs),
        )

    return {name: score(name) for name in names} if shared else {}


def by_suite(rows: list[Row]) -> dict[str, list[Row]]:
    return {suite: [row for row in rows if row.suite == suite] for suite in dict.fromkeys(row.suite for row in rows)}


@dataclass
class Results:
    command: str
    machine: str
    versions: dict[str, str]  # by contender, in column order
    rows: list[Row]

    def save(self, path: Path) -> None:
        try:
            path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")
        except OSError as error:
            fail(f"cannot write {path}: {error.strerror}")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            if saved["version"] != FORMAT_VERSION:
                fail(f"{path} has format version {saved['version']}, and only {FORMAT_VERSION} can be read")
            rows = [
                Row(**row | {"cells": {name: Cell(**cell) for name, cell in row["cells"].items()}})
                for row in saved["rows"]
            ]
            return Results(saved["command"], saved["machine"], saved["versions"], rows)
        except OSError as error:
            fail(f"cannot read {path}: {error.strerror}")
        except (ValueError, KeyError, TypeError) as error:
            fail(f"{path} was not written by --json: {error!r}")
