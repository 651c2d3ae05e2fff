# The side-by-side benchmark; docs/performance.md describes it.
#
#   make bench                                      every suite, saved to build/bench.json
#   make bench BENCH='patterns --only trees'        any arguments of scripts/bench/run.py
#   make bench BENCH='grid --peers= --runs 3'       one suite, quickly, against glibc alone
#   make bench-report                               build/bench.json into docs/performance{.md,.svg,-grid.md}

BENCH ?=
BENCH_JSON ?= build/bench.json
BENCH_VENV := build/bench-venv

.PHONY: bench bench-report test-bench

bench: build/libkerf.so build/libkerf.a
	scripts/bench/run.py kerf=build/libkerf.so --json $(BENCH_JSON) $(BENCH)

bench-report: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python scripts/bench/report.py $(BENCH_JSON)

test-bench:
	python3 -m unittest discover --quiet -s scripts/bench

$(BENCH_VENV)/installed:
	python3 -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --quiet --no-compile 'matplotlib>=3.11,<4'
	touch $@
