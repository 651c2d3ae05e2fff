"""What each suite runs. A workload is built for a contender only once it has been chosen."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

from contenders import Contender, c_library, is_ours
from inputs import inputs
from pairing import run_concurrently, slice_on_all_cpus, slice_on_one_cpu
from ratios import MIN_CONFIDENT_RUNS
from sampling import Command, PairRunner, Trial, counted
from servers import SERVICES
from toolchain import CACHE, HERE, WORKLOADS, compiled, fail, output_of, require
from watching import watched

GRID_OPERATIONS = ["pair", "batch", "churn", "exchange", "calloc", "aligned", "grow", "shrink"]
GRID_SIZES = {
    "64": 64,
    "1K": 1 << 10,
    "8K": 8 << 10,
    "64K": 64 << 10,
    "512K": 512 << 10,
    "4M": 4 << 20,
    "32M": 32 << 20,
}
# Enough steps for an allocator to adapt to the loop, however slow a step is.
MIN_GRID_STEPS = 32


@dataclass(frozen=True)
class Settings:
    seed: int
    length: float

    def command(self, program: str, workload: str) -> list[str]:
        return [program, workload, str(self.seed), str(self.length)]


@dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[[Contender], Trial | None]  # None: the contender cannot take part
    runs: int = MIN_CONFIDENT_RUNS
    run_pair: PairRunner | None = slice_on_one_cpu  # None: the contenders run one after another


def choose_slicing(is_threaded: bool) -> PairRunner:
    return slice_on_all_cpus if is_threaded else slice_on_one_cpu


def names_in(source: Path) -> list[str]:
    return output_of(compiled(source)).split()


def preloading(settings: Settings, source: Path, name: str, contender: Contender) -> Trial:
    return Command(settings.command(compiled(source), name), contender.preload)


def linking_by(
    link: Callable[[Contender, Path], str | None], settings: Settings, source: Path, name: str, contender: Contender
) -> Trial | None:
    program = link(contender, source)
    return Command(settings.command(program, name)) if program else None


def list_workloads(
    file: str, settings: Settings, run_pair: PairRunner | None = slice_on_one_cpu, runs: int = MIN_CONFIDENT_RUNS
) -> Iterator[Workload]:
    source = WORKLOADS / file
    for name in names_in(source):
        yield Workload(name, partial(preloading, settings, source, name), runs, run_pair)


def patterns(settings: Settings) -> Iterator[Workload]:
    yield from list_workloads("patterns.c", settings)
    yield from list_workloads("threads.c", settings, slice_on_all_cpus)


def grid(settings: Settings) -> Iterator[Workload]:
    @cache
    def calibrate(*cell: str) -> list[str]:
        """The command that takes about 100 ms on glibc at a length of 1."""
        command = [compiled(WORKLOADS / "grid.c"), *cell, str(settings.seed)]
        step_count = max(MIN_GRID_STEPS, int(output_of(*command, "0")))
        return [*command, str(max(1, round(step_count * settings.length)))]

    def prepare(cell: list[str], contender: Contender) -> Trial:
        return Command(calibrate(*cell), contender.preload)

    cells = product(GRID_OPERATIONS, GRID_SIZES.items(), (False, True), (False, True))
    for operation, (label, size), is_filled, is_threaded in cells:
        # Below a page, filling changes no page's residency. An exchange on one thread is churn.
        if (size < 4096 and not is_filled) or (operation == "exchange" and not is_threaded):
            continue
        name = f"{operation}-{label}" + "-filled" * is_filled + "-threads" * is_threaded
        cell = [operation, str(size), str(int(is_filled)), "2" if is_threaded else "1"]
        yield Workload(name, partial(prepare, cell), run_pair=choose_slicing(is_threaded))


def programs(settings: Settings) -> Iterator[Workload]:
    def prepare(script: Path, contender: Contender) -> Trial:
        package, program = re.findall(r"^(?:# Debian package:|exec) (\S+)", script.read_text(), re.MULTILINE)
        require(program, package)
        return Command(["env", f"DATA={inputs(settings.seed)}", "bash", str(script)], contender.preload)

    for script in sorted((HERE / "programs").glob("*.sh")):
        yield Workload(script.stem, partial(prepare, script), run_pair=choose_slicing("threads" in script.stem))


def services(settings: Settings) -> Iterator[Workload]:
    def prepare(name: str, contender: Contender) -> Trial:
        service = SERVICES[name]([str(settings.seed), str(settings.length)])
        # glibc is preloaded too, since Debian links Redis with jemalloc.
        library = contender.library or c_library()
        return partial(watched, service, library, CACHE / "logs" / f"{name}-{contender.name}.log")

    for name in SERVICES:
        yield Workload(name, partial(prepare, name), runs=1, run_pair=run_concurrently)


def startup(_: Settings) -> Iterator[Workload]:
    # The run is shorter than a time slice.
    yield Workload("echo", lambda contender: Command(["/bin/echo"], contender.preload), runs=200, run_pair=None)


def rust(settings: Settings) -> Iterator[Workload]:
    source = WORKLOADS / "collections.rs"
    for name in names_in(source):
        prepare = partial(linking_by, Contender.as_global_allocator, settings, source, name)
        yield Workload(name, prepare, run_pair=choose_slicing(name == "channel"))


def linking(settings: Settings) -> Iterator[Workload]:
    case = (settings, WORKLOADS / "patterns.c", "temporaries")
    yield Workload("preload", partial(preloading, *case))
    yield Workload("shared", partial(linking_by, Contender.linked_shared, *case))
    yield Workload("static", partial(linking_by, Contender.linked_static, *case))


def calls(settings: Settings) -> Iterator[Workload]:
    source = WORKLOADS / "calls.c"

    def prepare_8_gib(contender: Contender) -> Trial:
        if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
            fail("the 8GiB workload needs 12 GiB of memory: leave it out with --skip 8GiB")
        return preloading(settings, source, "8GiB", contender)

    # These read the elapsed time themselves, as `latency` does, so time slices would count.
    for name in ("1MiB", "1000-threads"):
        yield Workload(name, partial(preloading, settings, source, name), run_pair=None)
    yield Workload("8GiB", prepare_8_gib, runs=1, run_pair=None)


def pools(settings: Settings) -> Iterator[Workload]:
    source = WORKLOADS / "pools.cpp"

    def prepare(name: str, contender: Contender) -> Trial | None:
        has_kerf_calls = contender.library and is_ours(contender.library)
        return preloading(settings, source, name, contender) if has_kerf_calls or "kerf" not in name else None

    for name in names_in(source):
        yield Workload(name, partial(prepare, name))


def instructions(settings: Settings) -> Iterator[Workload]:
    def prepare(name: str, contender: Contender) -> Trial | None:
        # snmalloc aborts at start-up under valgrind.
        if contender.name == "snmalloc":
            return None
        require("valgrind", "valgrind")
        program = compiled(WORKLOADS / "instructions.c")
        small, large = (settings.command(program, f"{name}-{scale}") for scale in ("1x", "100x"))
        return partial(counted, small, large, contender.preload)

    for name in ("live-blocks", "free-chunks", "threads"):
        yield Workload(name, partial(prepare, name), runs=1, run_pair=None)


SUITES: dict[str, Callable[[Settings], Iterator[Workload]]] = {
    "programs": programs,
    "services": services,
    "patterns": patterns,
    "grid": grid,
    "startup": startup,
    "c++": partial(list_workloads, "containers.cpp"),
    "rust": rust,
    "linking": linking,
    "scaling": partial(list_workloads, "scaling.c"),
    "latency": partial(list_workloads, "latency.c", run_pair=None),
    "fragmentation": partial(list_workloads, "fragmentation.c", run_pair=None, runs=1),
    "calls": calls,
    "pools": pools,
    "instructions": instructions,
}
