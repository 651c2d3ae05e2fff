#!/usr/bin/env bash
# Runs every formatter and linter, and fails at the end if any of them did.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit

status=0
check() {
  echo "+ $*"
  "$@" || status=1
}
mapfile -t shell < <(git ls-files '*.sh' .ci/run)
mapfile -t python < <(git ls-files '*.py')

check cargo fmt --all --check
check scripts/test/layers.py
check cargo clippy --quiet --workspace --all-targets -- -D warnings
check cargo clippy --quiet --package kerf-malloc --all-targets --no-default-features -- -D warnings
check cargo fmt --manifest-path fuzz/Cargo.toml --check
check env RUSTFLAGS='--cfg fuzzing' cargo clippy --quiet --package kerf-malloc --no-default-features --target-dir target/fuzzing -- -D warnings
check shellcheck --external-sources --source-path=SCRIPTDIR "${shell[@]}"
check ruff check --quiet --no-cache "${python[@]}"
check ruff format --quiet --no-cache --check "${python[@]}"
check mypy --strict --cache-dir build/mypy "${python[@]}"
check npm run --silent lint
exit $status
