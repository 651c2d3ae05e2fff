# shellcheck shell=bash source=../app.sh
# CPython's own tests of threads, fork, subprocesses and ctypes.
. "$(dirname "$0")/../app.sh"
needs python3
"${on_heap[@]}" python3 -c 'import test.test_threading' || exit 77

# Many of these tests require an empty stderr from their children.
PYTHONMALLOC=malloc "${on_heap[@]}" KERF_STATS=0 python3 -m test --verbose -j 4 --tempdir "$PWD" \
  test_threading test_thread test_threading_local test_fork1 test_wait4 test_subprocess test_ctypes >log 2>&1 || true
grep -oE '^(Ran [0-9]+ tests|OK.*|FAIL.*|ERROR.*|(Tests r|R)esult: .*)' log | sort
