#!/usr/bin/env python3
"""Rewrites the figures of docs/performance.md, its chart and its grid from results that run.py saved.

Several files are merged row by row, and the last to hold a row wins. Nothing is kept from the old pages.
"""

import argparse
from pathlib import Path

import chart
import pages
from results import Results
from toolchain import ROOT, fail


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md")
    options = parser.parse_args()
    report = pages.Report([Results.load(path) for path in options.results])
    image, grid = options.page.with_suffix(".svg"), options.page.with_stem(f"{options.page.stem}-grid")
    try:
        page = pages.filled(options.page.read_text(), report.sections(image.name, grid.name))
        chart.draw(report.charted(), pages.SUBJECT, image)
        grid.write_text(report.grid(options.page.name))
        options.page.write_text(page)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
