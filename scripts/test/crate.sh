#!/usr/bin/env bash
# Builds rust-tests/ as a user of the crate would, with link-time optimisation, and runs each case.
#
#   crate.sh [TARGET]
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=toolchains.sh
source scripts/test/toolchains.sh

target=${1:-}
built=${CARGO_TARGET_DIR:-target}/$target/release
cases=(threads_end fork_among_threads)
parts=(--bins)
if [[ $target == *musl ]]; then
  export RUSTFLAGS="${RUSTFLAGS:-} $static_musl_flags"
else
  # musl has no fibers, and its static programs no plugins.
  cases+=(fiber_changes_threads "plugin_loads $built/libkerf_rust_tests.so")
  parts+=(--lib)
fi

run() { ${TEST_EMULATOR:+"$TEST_EMULATOR"} "$built/kerf-rust-tests" "$@"; }

for features in "" malloc; do
  cargo build --quiet --release --package kerf-rust-tests ${target:+--target "$target"} "${parts[@]}" --features "$features"
  for case in "${cases[@]}"; do
    read -ra arguments <<<"$case"
    run "${arguments[@]}" || { echo "FAILED: $case, with features '$features'" && exit 1; }
  done
  said=$(ulimit -c 0 && run double_free 2>&1) || true
  [[ $said == *"double free"* ]] || { echo "FAILED: a double free gave '$said'" && exit 1; }
done
echo "the crate passes $((${#cases[@]} + 1)) cases, with and without malloc"
