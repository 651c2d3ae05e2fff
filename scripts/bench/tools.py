"""What the benchmarks of the checker and of the profiler share."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from toolchain import HERE, ROOT

KERF = str(ROOT / "build/kerf")


def parser_for(description: str | None, suites: Iterable[str], runs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("suite", choices=list(suites))
    parser.add_argument("--only", nargs="+", help="the suite's cases, by name")
    parser.add_argument("--runs", type=int, default=runs)
    parser.add_argument("--scripts", type=Path, default=HERE / "programs", help="a folder of programs")
    parser.add_argument("--data", type=Path, help="the folder that they read")
    return parser


def chosen_scripts(options: argparse.Namespace) -> list[Path]:
    scripts = sorted(options.scripts.resolve().glob("*.sh"))
    return [script for script in scripts if not options.only or script.stem in options.only]
