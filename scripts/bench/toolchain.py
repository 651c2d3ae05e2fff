"""Where the benchmark keeps things, and how it runs tools and compiles workloads."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
WORKLOADS = HERE / "workloads"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kerf-bench"

# The -fno- flags stop the compiler from deleting an allocation together with its free.
C_FLAGS = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-D_GNU_SOURCE"]
COMPILERS = {
    ".c": ["cc", "-fno-builtin", *C_FLAGS],
    ".cpp": ["c++", "-std=c++17", "-fno-allocation-dce", *C_FLAGS],
    ".rs": ["rustc", "--edition=2024", "-Copt-level=3", "-Clto", "-Ccodegen-units=1", "-Cpanic=abort", "-Dwarnings"],
}


def progress(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    sys.exit(f"bench: {message}")


def require(needed: str, package: str) -> None:
    """A program on the path, or any file by its whole name."""
    if not (Path(needed).exists() if "/" in needed else shutil.which(needed)):
        fail(f"{needed} is missing: install the package {package}, or choose other workloads")


def output_of(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        fail(f"{command[0]} is needed but not installed")
    if done.returncode:
        fail(f"{shlex.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout.strip()


@cache
def compiled(source: Path, *flags: str, library: Path | None = None) -> str:
    """Builds a program into the cache, and again when its source, flags or linked `library` change."""
    command = [*COMPILERS[source.suffix], str(source), *flags]
    digest = hashlib.sha256(repr(command).encode())
    for path in filter(None, [source, WORKLOADS / "workload.h", *sorted((ROOT / "include").iterdir()), library]):
        digest.update(path.read_bytes())
    program = CACHE / "bin" / f"{source.stem}-{digest.hexdigest()[:12]}"
    if not program.exists():
        progress(f"compiling {source.name}" + (f" with {library.name}" if library else ""))
        program.parent.mkdir(parents=True, exist_ok=True)
        output_of(*command, "-o", program)
    return str(program)
