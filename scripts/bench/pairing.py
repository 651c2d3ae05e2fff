"""Ways to run two trials at once, so that the machine's noise affects both alike."""

import os
import select
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from sampling import Command, Sample, Trial, measurer, parse_sample

TIME_SLICE_SECONDS = 0.005


class SlicedRun:
    """One run of a command, which executes only during `run_slice`."""

    def __init__(self, command: Command, cpus: set[int], stack: ExitStack) -> None:
        self.command = command
        self.stdout, self.stderr = (
            stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
            for _ in range(2)
        )
        self.process = subprocess.Popen(
            [measurer(), "--stopped", command.preload, *command.arguments],
            stdin=subprocess.DEVNULL,
            stdout=self.stdout,
            stderr=self.stderr,
        )
        stack.callback(self.kill)
        self.pidfd = os.pidfd_open(self.process.pid)
        stack.callback(os.close, self.pidfd)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        os.sched_setaffinity(self.process.pid, cpus)
        self.elapsed_seconds = 0.0

    def run_slice(self, timeout: float | None) -> bool:
        """Returns whether the command is still running."""
        start = time.perf_counter()
        os.killpg(self.process.pid, signal.SIGCONT)
        has_exited = select.select([self.pidfd], [], [], timeout)[0]
        if not has_exited:
            os.killpg(self.process.pid, signal.SIGSTOP)
        self.elapsed_seconds += time.perf_counter() - start
        return not has_exited

    def kill(self) -> None:
        # The process is reaped only here, so its group's ID cannot have been reused.
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def read_sample(self, is_threaded: bool) -> Sample:
        self.stdout.seek(0)
        self.stderr.seek(0)
        return parse_sample(
            self.command,
            self.stdout.read(),
            self.stderr.read(),
            lambda _, cpu_seconds: self.elapsed_seconds if is_threaded else cpu_seconds,
        )


def run_in_slices(trials: list[Trial], is_threaded: bool) -> list[Sample]:
    commands = [trial for trial in trials if isinstance(trial, Command)]
    if len(commands) != len(trials):
        raise TypeError("only a Command can run in time slices")
    all_cpus = os.sched_getaffinity(0)
    with ExitStack() as stack:
        runs = [SlicedRun(command, all_cpus if is_threaded else {max(all_cpus)}, stack) for command in commands]
        running = runs
        while running:
            timeout = TIME_SLICE_SECONDS if len(running) > 1 else None
            running = [run for run in running if run.run_slice(timeout)]
        return [run.read_sample(is_threaded) for run in runs]


def slice_on_one_cpu(trials: list[Trial]) -> list[Sample]:
    """Measures CPU time. The trials share a CPU, as the speeds of two virtual CPUs vary independently."""
    return run_in_slices(trials, is_threaded=False)


def slice_on_all_cpus(trials: list[Trial]) -> list[Sample]:
    """Measures the elapsed time of each trial's slices, which needs an idle machine."""
    return run_in_slices(trials, is_threaded=True)


def run_concurrently(trials: list[Trial]) -> list[Sample]:
    """For services, whose timers and idle periods time slices would distort."""
    with ThreadPoolExecutor(len(trials)) as executor:
        return list(executor.map(lambda trial: trial(), trials))
