"""The benchmark's own checks and arithmetic. Nothing here depends on a timing."""

import os
import sys
import tempfile
import unittest
from dataclasses import replace
from functools import partial
from pathlib import Path

import contenders
import outside
import pages
import run
from pairing import run_concurrently, slice_on_all_cpus, slice_on_one_cpu
from ratios import Ratio, combine_ratios, estimate_ratio
from results import GROWTH, Cell, Results, Row, Score, scores
from sampling import Command, Sample, Trial, race, race_in_pairs, timed
from suites import GRID_OPERATIONS, SUITES, Settings
from toolchain import ROOT, WORKLOADS, compiled, output_of
from watching import Service, watched


def row(unit: str = "ms", **values: float) -> Row:
    return Row("suite", "workload", unit, 1, {name: Cell(value, value) for name, value in values.items()})


class Checks(unittest.TestCase):
    def test_a_library_without_malloc_is_refused(self) -> None:
        libm = Path(output_of("cc", "-print-file-name=libm.so.6"))
        with self.assertRaisesRegex(SystemExit, "does not serve malloc"):
            contenders.given("libm", libm)

    def test_different_outputs_stop_the_run(self) -> None:
        trials = {word: partial(timed, ["echo", word]) for word in ("one", "two")}
        with self.assertRaisesRegex(SystemExit, "two printed 'two"):
            race("suite", "echo", dict(trials), 1)

    def test_a_failed_process_stops_the_run(self) -> None:
        with self.assertRaisesRegex(SystemExit, "exited with status 3\nno room"):
            timed(["sh", "-c", "echo no room >&2; exit 3"])

    def test_figures_are_no_part_of_the_output(self) -> None:
        sample = timed(["printf", r"figure\tp99\t12.5\tns\nfigure\tend\t3\tMiB\n42\n"])
        self.assertEqual(sample, Sample("42\n", {("p99", "ns"): 12.5, ("end", "MiB"): 3}))


class Arithmetic(unittest.TestCase):
    def test_a_cell_is_the_median_of_its_rounds(self) -> None:
        samples = iter(Sample("", {("t", "ms"): value, ("m", "MiB"): value}, value) for value in (5, 1, 9))
        time, memory = race("suite", "workload", {"glibc": lambda: next(samples)}, 3)
        self.assertEqual((time.cells["glibc"], memory.cells["glibc"]), (Cell(5, 5, None, [5, 1, 9]),) * 2)

    def test_means_cover_only_comparable_rows(self) -> None:
        rows = [row(glibc=8, kerf=4), row(glibc=8, kerf=1), row(glibc=99), row(GROWTH, glibc=1, kerf=99)]
        self.assertEqual(str(scores(rows)["kerf"]), str(Score(Ratio.without_interval(4), 0.25)))

    def test_the_lead_is_over_the_best_of_the_others(self) -> None:
        self.assertEqual(row(glibc=8, kerf=4, mimalloc=2).lead("kerf"), (Ratio.without_interval(0.5), "mimalloc"))

    def test_results_load_as_saved_unless_the_version_differs(self) -> None:
        results = Results("command", "machine", {"glibc": "2.36"}, [row(glibc=8)])
        results.rows[0].cells["glibc"].rounds = [7, 8, 9]
        with tempfile.TemporaryDirectory() as folder:
            results.save(path := Path(folder, "results.json"))
            self.assertEqual(Results.load(path), results)
            path.write_text('{"version": 2}')
            with self.assertRaisesRegex(SystemExit, "format version 2"):
                Results.load(path)


class Intervals(unittest.TestCase):
    def test_the_interval_has_the_ranks_of_the_sign_test(self) -> None:
        # From the table of critical values at the 5% level, two-sided.
        for count, rank in {6: 1, 8: 1, 9: 2, 12: 3, 20: 6, 100: 40}.items():
            ratio = estimate_ratio(range(1, count + 1))
            self.assertEqual((ratio.low, ratio.high), (rank, count + 1 - rank))
            self.assertGreaterEqual(ratio.confidence, 0.95)

    def test_a_lower_confidence_is_shown(self) -> None:
        self.assertEqual(str(estimate_ratio([2])), "2.00x")
        self.assertEqual(str(estimate_ratio([1, 2, 3])), "2.00x [1.00, 3.00] 75%")
        self.assertEqual(str(estimate_ratio([1, 2, 2, 2, 2, 3])), "2.00x [1.00, 3.00]")

    def test_a_mean_of_four_ratios_has_half_their_margin(self) -> None:
        self.assertEqual(str(combine_ratios([Ratio(8, 2, 32, 0.95)] * 4)), "8.00x [4.00, 16.00]")
        self.assertEqual(str(combine_ratios([Ratio(8, 2, 32, 0.95), Ratio.without_interval(2)])), "4.00x")


class Pairs(unittest.TestCase):
    def test_noise_that_a_pair_shares_cancels(self) -> None:
        noise = iter(range(1, 100, 7))

        def run_with_noise(pair: list[Trial]) -> list[Sample]:
            factor = next(noise)
            return [Sample("", {("", "ms"): trial().figures["", "ms"] * factor}) for trial in pair]

        times = {"glibc": 6.0, "kerf": 2.0, "mimalloc": 1.0}
        trials: dict[str, Trial] = {name: partial(Sample, "", {("", "ms"): time}) for name, time in times.items()}
        (paired,) = race_in_pairs("suite", "workload", trials, 6, "kerf", run_with_noise)
        gains = {name: str(score.gain) for name, score in scores([paired]).items()}
        self.assertEqual((gains["kerf"], gains["mimalloc"]), ("3.00x [3.00, 3.00]", "6.00x [6.00, 6.00]"))

    def test_both_commands_run_before_either_ends(self) -> None:
        script = 'touch "$0/$1"; until [ -e "$0/$2" ]; do sleep 0.001; done; echo "$1"'
        for run_pair in (slice_on_one_cpu, slice_on_all_cpus, run_concurrently):
            with tempfile.TemporaryDirectory() as directory:
                prefix = ["timeout", "--foreground", "60", "sh", "-c", script, directory]
                samples = run_pair([Command([*prefix, "a", "b"]), Command([*prefix, "b", "a"])])
                self.assertEqual([sample.output for sample in samples], ["a\n", "b\n"])

    def test_only_a_threaded_pair_gets_every_cpu(self) -> None:
        command = Command(["env", "-i", "nproc"])
        for run_pair, expected in ((slice_on_one_cpu, 1), (slice_on_all_cpus, len(os.sched_getaffinity(0)))):
            self.assertEqual([int(sample.output) for sample in run_pair([command, command])], [expected] * 2)

    def test_a_failure_or_a_different_output_stops_the_run(self) -> None:
        for script, message in (("exit 3", "exited with status 3"), ("echo other", "kerf printed 'other")):
            trials: dict[str, Trial] = {"glibc": Command(["true"]), "kerf": Command(["sh", "-c", script])}
            with self.assertRaisesRegex(SystemExit, message):
                race_in_pairs("suite", "workload", trials, 1, "kerf", slice_on_one_cpu)


class Grid(unittest.TestCase):
    def test_wildcards_select_cells(self) -> None:
        names = [workload.name for workload in SUITES["grid"](Settings(1, 1))]
        expected = {"exchange-32M-threads", "exchange-32M-filled-threads", "grow-64-filled"}
        self.assertEqual(run.match_names(["exchange-32M*", "grow-64-filled"], names), expected)
        with self.assertRaisesRegex(SystemExit, "no workload named .-7M"):
            run.match_names(["*-7M"], names)

    def test_every_operation_completes_its_steps(self) -> None:
        for operation in GRID_OPERATIONS:
            self.assertEqual(output_of(compiled(WORKLOADS / "grid.c"), operation, "64", "1", "2", "1", "3000"), "3000")


def watch(program: str) -> Sample:
    with tempfile.TemporaryDirectory() as folder:
        service = Service([sys.executable, "-uc", f"import os, sys\n{program}\nsys.stdin.read()"])
        return watched(service, contenders.c_library(), Path(folder, "log"), idle_seconds=0)


class Services(unittest.TestCase):
    def test_a_brief_peak_is_seen_and_is_no_part_of_the_idle_figure(self) -> None:
        sample = watch("print(len(b'x' * (100 << 20)))\nprint('idle')")
        self.assertEqual(sample.output, f"{100 << 20}\n")
        self.assertGreater(sample.peak_mib or 0, 100)
        self.assertTrue(0 < (sample.idle_mib or 0) < 50, sample)

    def test_workers_count_but_what_they_share_counts_once(self) -> None:
        sample = watch("shared = b'x' * (100 << 20)\nif not os.fork():\n own = b'y' * (50 << 20)\n print('idle')")
        self.assertTrue(150 < (sample.idle_mib or 0) < 200, sample)

    def test_a_server_that_ends_stops_the_run(self) -> None:
        with self.assertRaisesRegex(SystemExit, "server ended with status 1.*\nno room"):
            watch("sys.exit('no room')")


def run_of(command: str, suite: str, **values: float) -> Results:
    return Results(command, "machine", dict.fromkeys(values, "1"), [replace(row("ms", **values), suite=suite)])


class Pages(unittest.TestCase):
    def test_work_of_others_comes_first_and_a_missing_suite_is_named(self) -> None:
        runs = [run_of(suite, suite, glibc=8, kerf=4) for suite in ("patterns", "mimalloc-bench", "programs")]
        summary = pages.Report(runs).summary("chart", "grid")
        self.assertRegex(summary, "real programs .*\n.* mimalloc-bench .*\n.* patterns of our own . 2.00x / 0.50x")
        self.assertIn("Not run for this page: `services`, `grid`, `startup`", summary)

    def test_a_run_that_was_repeated_leaves_neither_figures_nor_its_command(self) -> None:
        runs = [run_of("earlier", "rust", glibc=777, kerf=4), run_of("later", "rust", glibc=8, kerf=4)]
        grid = pages.Report(runs).grid("page")
        self.assertIn("```sh\nlater\n```", grid)
        self.assertNotIn("777", grid)

    def test_losses_are_of_time_or_of_memory(self) -> None:
        runs = [run_of("", "rust", glibc=80, kerf=100, mimalloc=50), run_of("", "c++", glibc=100, kerf=104)]
        lines = pages.Report(runs).losses().splitlines()
        self.assertEqual(lines[2:], ["| `rust` | `workload` 0.50x (mimalloc) | `workload` 1.25x |"])

    def test_the_page_has_a_place_for_every_section(self) -> None:
        page = (ROOT / "docs" / "performance.md").read_text()
        sections = pages.Report([run_of("the command", "rust", glibc=8, kerf=4)]).sections("chart", "grid")
        emptied = pages.filled(page, dict.fromkeys(sections, ""))
        self.assertEqual(pages.filled(page, sections), pages.filled(emptied, sections))
        self.assertIn("the command", pages.filled(page, sections))

    def test_outside_figures_read_as_a_spreadsheet_saves_them(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path, header = Path(folder, "figures.csv"), "\ufeffworkload,allocator,seconds,peak_mib\r\n"
            path.write_text(f"{header}one,glibc,3,10\r\none,glibc,2,20\r\n\r\none,kerf,1,\r\n", encoding="utf-8")
            cells = {"glibc": Cell(2.5, 15, None, [3, 2]), "kerf": Cell(1, None, None, [1])}
            self.assertEqual(outside.rows_in(path, "suite", list(cells)), [Row("suite", "one", "s", 1, cells)])
            path.write_text(f"{header}one,glibc,0,10\r\n", encoding="utf-8")
            with self.assertRaisesRegex(SystemExit, "line 2: 0 is not a number above 0"):
                outside.rows_in(path, "suite", list(cells))
