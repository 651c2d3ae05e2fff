"""Runs a service under load, leaves it idle, and reads the memory and CPU time of its processes.

Whichever process makes the load prints a result that no allocator can change, then the line "idle", and
waits for its input to end. A client starts together with its server, so it retries its first connection.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from sampling import Sample
from toolchain import fail

IDLE_MARK = "idle\n"
IDLE_SECONDS = 3.0
SAMPLE_SECONDS = 0.05
LOAD_LIMIT_SECONDS = 600
STOP_LIMIT_SECONDS = 20


@dataclass(frozen=True)
class Service:
    """Commands that run in one new folder. Only the server gets the allocator, and only it is measured."""

    server: list[str]
    client: list[str] = field(default_factory=list)  # none if the server makes its own load
    setup: list[str] = field(default_factory=list)


def proc(pid: int, name: str) -> str:
    """Empty once the process has gone, as a worker may at any time."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def mib(pid: int, name: str, key: str) -> float:
    found = re.search(rf"^{key}:\s+(\d+) kB", proc(pid, name), re.MULTILINE)
    return int(found[1]) / 1024 if found else 0


def family(pid: int) -> list[int]:
    children = proc(pid, f"task/{pid}/children").split()
    return [pid, *(member for child in children for member in family(int(child)))]


def resident_mib(pid: int) -> float:
    """A page that forked workers share counts once."""
    members = family(pid)
    if len(members) == 1:
        return mib(pid, "status", "VmRSS")
    return sum(mib(member, "smaps_rollup", "Pss") for member in members)


def cpu_seconds(pid: int) -> float:
    # User and system time, of the process and of the children that it has waited for.
    ticks = [int(tick) for member in family(pid) for tick in proc(member, "stat").rpartition(")")[2].split()[11:15]]
    return sum(ticks) / os.sysconf("SC_CLK_TCK")


@contextmanager
def running(command: list[str], output: Path, log: Path, preload: str = "") -> Iterator["subprocess.Popen[bytes]"]:
    environment = os.environ | {"LD_PRELOAD": preload, "PYTHONDONTWRITEBYTECODE": "1"}
    with output.open("wb") as stdout, log.open("ab") as stderr:
        process = subprocess.Popen(
            command,
            cwd=output.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
        )
    try:
        yield process
    finally:
        stop(process)


def stop(process: "subprocess.Popen[bytes]") -> None:
    """Gently at first, so that what an allocator prints at exit reaches the log."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=0.5)
        return
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_LIMIT_SECONDS)
        return
    for member in family(process.pid):
        with suppress(ProcessLookupError):
            os.kill(member, signal.SIGKILL)
    process.wait()


def watched(service: Service, library: Path, log: Path, idle_seconds: float = IDLE_SECONDS) -> Sample:
    def give_up(why: str) -> NoReturn:
        fail("\n".join([f"{why}; {log} ends with:", *log.read_text(errors="replace").splitlines()[-15:]]))

    def check_running() -> None:
        for role, process in processes.items():
            if process.poll() is not None:
                give_up(f"the {role} ended with status {process.returncode}")

    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kerf-bench-")))
        if service.setup:
            with running(service.setup, folder / "setup.out", log) as setup:
                if setup.wait():
                    give_up(f"the setup ended with status {setup.returncode}")
        # A server that gives up root may be unable to read the original.
        preload = str(shutil.copy(library, folder))
        server = stack.enter_context(running(service.server, output := folder / "server.out", log, preload))
        processes = {"server": server}
        if service.client:
            processes["client"] = stack.enter_context(running(service.client, output := folder / "client.out", log))
        peak, deadline = 0.0, time.monotonic() + LOAD_LIMIT_SECONDS
        while not (result := output.read_text()).endswith(IDLE_MARK):
            check_running()
            if time.monotonic() > deadline:
                give_up(f"the load took more than {LOAD_LIMIT_SECONDS} s")
            began = time.thread_time()
            peak = max(peak, resident_mib(server.pid))
            # Summing many workers' pages is slow, and must leave the cores to them.
            time.sleep(max(SAMPLE_SECONDS, 5 * (time.thread_time() - began)))
        time.sleep(idle_seconds)
        idle, cpu = resident_mib(server.pid), cpu_seconds(server.pid)
        peak = max(peak, idle, mib(server.pid, "status", "VmHWM"))
        is_loaded = preload in proc(server.pid, "maps")
        check_running()
        if not is_loaded:
            give_up(f"the server did not load {library}")
    return Sample(result.removesuffix(IDLE_MARK), {("", "CPU s"): cpu}, peak, idle)
