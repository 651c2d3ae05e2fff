"""The Markdown that is made from ratios import CONFIDENCE
from results: the sections of the performance page, and the grid beside it."""

import re
from collections.abc import Iterable, Mapping

from ratios import CONFIDENCE
from results import BASELINE, Results, Row, Score, by_suite, scores
from suites import SUITES
from toolchain import fail

SUBJECT = "kerf"
# The summary's suites, work that we did not write first. Another harness runs mimalloc-bench: see outside.py.
HEADLINES = {
    "programs": "real programs",
    "services": "services",
    "mimalloc-bench": "benchmarks of mimalloc-bench",
    "patterns": "patterns of our own",
}
# Smaller gaps are left to the tables.
LOSS_BELOW = 0.9
MORE_MEMORY_ABOVE = 1.05
# In a small process the ratio is only the cost of starting.
LEAST_EXTRA_MIB = 4
LOSSES_SHOWN = 6


def table(header: list[str], lines: Iterable[list[str]], left_columns: int = 1) -> str:
    rule = ["---"] * left_columns + ["--:"] * (len(header) - left_columns)
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in [header, rule, *lines])
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def columns(cells: Mapping[str, object], names: list[str]) -> list[str]:
    return [str(cells.get(name, "-")) for name in names]


def verdict(row: Row) -> str:
    if not (lead := row.lead(SUBJECT)):
        return ""
    return f"**{lead[0]}**" if lead[0].estimate < LOSS_BELOW else str(lead[0])


def slower(rows: list[Row]) -> list[str]:
    leads = sorted((*lead, row.name) for row in rows if (lead := row.lead(SUBJECT)))
    return [f"`{name}` {ratio} ({rival})" for ratio, rival, name in leads if ratio.estimate < LOSS_BELOW]


def larger(rows: list[Row]) -> list[str]:
    ratios = []
    for row in (row for row in rows if SUBJECT in row.cells and BASELINE in row.cells):
        own, base = row.cells[SUBJECT].peak_mib, row.cells[BASELINE].peak_mib
        if own and base and own > max(base * MORE_MEMORY_ABOVE, base + LEAST_EXTRA_MIB):
            ratios.append((own / base, row.name))
    return [f"`{name}` {ratio:.2f}x" for ratio, name in sorted(ratios, reverse=True)]


def worst_of(losses: list[str]) -> str:
    rest = [f"{len(losses) - LOSSES_SHOWN} more"] if len(losses) > LOSSES_SHOWN else []
    return ", ".join(losses[:LOSSES_SHOWN] + rest)


def filled(page: str, sections: Mapping[str, str]) -> str:
    """Replaces what lies between each section's two marks."""
    for name, text in sections.items():
        begin, end = f"<!-- `make bench-report` writes the {name} -->", "<!-- end -->"
        if not (old := re.search(f"{re.escape(begin)}(.*?){end}", page, re.DOTALL)):
            fail(f"the page lacks the lines {begin} and {end}")
        page = f"{page[: old.start(1)]}\n\n{text}\n\n{page[old.end(1) :]}"
    return page


class Report:
    def __init__(self, runs: list[Results]) -> None:
        if len(machines := {run.machine for run in runs}) > 1:
            fail(f"the results come from different machines: {'; '.join(sorted(machines))}")
        self.machine = runs[0].machine
        latest = {(row.suite, row.name): (row, run) for run in runs for row in run.rows}
        found = by_suite([row for row, _ in latest.values()])
        if not any(SUBJECT in row.cells for row, _ in latest.values()):
            fail(f"the results have no contender named {SUBJECT}")
        self.suites = {suite: found[suite] for suite in [*HEADLINES, *SUITES, *found] if suite in found}
        # A run whose every row was measured again made none of the figures.
        self.runs = [run for run in runs if any(run is source for _, source in latest.values())]
        self.versions = {name: version for run in self.runs for name, version in run.versions.items()}

    def names_in(self, rows: list[Row]) -> list[str]:
        return [name for name in self.versions if any(name in row.cells for row in rows)]

    def charted(self) -> dict[str, dict[str, Score]]:
        shown = [suite for suite in self.suites if suite in HEADLINES] or list(self.suites)
        return {suite: scores(self.suites[suite]) for suite in shown}

    def means(self, titles: Mapping[str, str]) -> str:
        names = [name for name in self.versions if name != BASELINE]
        lines = ([title, *columns(scores(self.suites[suite]), names)] for suite, title in titles.items())
        return table(["", *names], lines)

    def rows_of(self, suite: str) -> str:
        rows = self.suites[suite]
        names = self.names_in(rows)
        lines = ([row.name, row.unit, *columns(row.cells, names), verdict(row)] for row in rows)
        return table(["Workload", "Unit", *names, f"{SUBJECT} against the best"], lines, 2)

    def summary(self, image: str, grid: str) -> str:
        headlines = {
            suite: f"{len(self.suites[suite])} {what}" for suite, what in HEADLINES.items() if suite in self.suites
        }
        parts = [self.means(headlines)] if headlines else []
        parts.append(f"![The gain and the peak memory of each allocator against glibc]({image})")
        if "services" in self.suites:
            parts += ["Each service's CPU seconds / peak MiB / idle MiB:", self.rows_of("services")]
        if others := {suite: f"`{suite}`" for suite in self.suites if suite not in HEADLINES}:
            parts += [
                "The narrower suites. In `fragmentation` and `instructions`, the gain is in memory and instructions:",
                self.means(others),
            ]
        if absent := [f"`{suite}`" for suite in {**HEADLINES, **SUITES} if suite not in self.suites]:
            parts.append(f"Not run for this page: {', '.join(absent)}.")
        return "\n\n".join([*parts, f"[The grid]({grid}) has every workload's figures.", self.provenance()])

    def losses(self) -> str:
        header = [
            "Suite",
            f"Below {LOSS_BELOW}x of the best other",
            f"Peak above {MORE_MEMORY_ABOVE}x of glibc's, by over {LEAST_EXTRA_MIB} MiB",
        ]
        lines = [[f"`{suite}`", worst_of(slower(rows)), worst_of(larger(rows))] for suite, rows in self.suites.items()]
        return table(header, (line for line in lines if any(line[1:])), len(header))

    def provenance(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        commands = "\n".join(dict.fromkeys(run.command for run in self.runs))
        return f"Machine: {self.machine}.\nVersions: {versions}. The figures come from:\n\n```sh\n{commands}\n```"

    def sections(self, image: str, grid: str) -> dict[str, str]:
        return {"summary": self.summary(image, grid), "losses": self.losses()}

    def grid(self, page: str) -> str:
        introduction = (
            f"`make bench-report` writes this file, and [Performance]({page}) explains it. A cell is the figure / peak "
            "MiB / idle MiB,\nas far as those are measured, and less is better. The last column is how many times "
            f"better {SUBJECT}'s figure is\nthan the best of the others, in bold below {LOSS_BELOW}. "
            f"Brackets hold its {CONFIDENCE:.0%} confidence interval,\nunless a lower level follows them."
        )
        tables = (f"## {suite}\n\n{self.rows_of(suite)}" for suite in self.suites)
        return "\n\n".join(["# Every figure", introduction, self.provenance(), *tables]) + "\n"
