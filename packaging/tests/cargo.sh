#!/bin/bash
# Tries `cargo install --git` and a Cargo dependency, from a clone of the last commit.
set -euo pipefail
# shellcheck source=packaging/tests/common.sh
source "$(dirname "$0")/common.sh"

clone=$scratch/kerf-install-test-$$
git clone --quiet "$repository" "$clone"
# Cargo names its copies of the clone after the folder.
forget_clone() { rm -rf "$clone" "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/"${clone##*/}"-*; }
trap 'forget_clone; rm -rf "$scratch"' EXIT

cp -r "$tests/rust" project
sed "s|@URL@|file://$clone|" project/Cargo.toml.in >project/Cargo.toml
says 0 "Rust uses kerf, and C uses glibc" cargo run --quiet --manifest-path project/Cargo.toml
says 0 "Rust uses kerf, and C uses kerf" cargo run --quiet --manifest-path project/Cargo.toml --features malloc
echo "the Cargo project works"

# With make's profile and folder, the command's dependencies are built already. The libraries inside
# are built afresh, as users get them.
cargo install --quiet --locked --profile command --target-dir "$repository/target" \
    --git "file://$clone" --root installed kerf-cli
forget_clone
try_command installed/bin/kerf
echo "cargo install works"
