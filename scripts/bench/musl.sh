#!/usr/bin/env bash
# Times Rust's collections in a static musl program, on musl's malloc, the mimalloc crate and kerf::Kerf.
#
#   musl.sh [RUNS]    prints the least time of each, in milliseconds
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=../test/toolchains.sh
source scripts/test/toolchains.sh

runs=${1:-5} target=x86_64-unknown-linux-musl project=$PWD/build/bench-musl
allocators=(musl mimalloc kerf)

once musl-x86_64 musl_compiler amd64 gcc
once kernel-x86_64 kernel_headers gcc
use_rust_target $target "$toolchains/musl-x86_64/cc"
export CC_x86_64_unknown_linux_musl=$toolchains/musl-x86_64/cc CFLAGS="-isystem $toolchains/kernel-x86_64"
export RUSTFLAGS=$static_musl_flags CARGO_TARGET_DIR=$PWD/build/musl-x86_64/target

mkdir -p "$project/src/bin"
cat >"$project/Cargo.toml" <<TOML
[package]
name = "bench-musl"
edition = "2024"
[dependencies]
kerf-malloc = { path = "../..", default-features = false }
mimalloc = "0.1"
[lints.rust]
unexpected_cfgs = "allow"
[profile.release]
lto = "fat"
codegen-units = 1
panic = "abort"
[workspace]
TOML
declare -A types=([musl]=std::alloc::System [mimalloc]=mimalloc::MiMalloc [kerf]=kerf::Kerf)
for name in "${allocators[@]}"; do
  cat scripts/bench/workloads/collections.rs - >"$project/src/bin/$name.rs" \
    <<<"#[global_allocator] static CHOSEN: ${types[$name]} = ${types[$name]};"
done
cargo build --quiet --release --manifest-path "$project/Cargo.toml" --target $target
built=$CARGO_TARGET_DIR/$target/release

printf '%12s' "" "${allocators[@]}" && echo
for workload in $("$built/kerf"); do
  declare -A least=()
  for ((run = 0; run < runs; run++)); do
    for name in $(shuf -e "${allocators[@]}"); do
      start=${EPOCHREALTIME//[.,]/}
      "$built/$name" "$workload" 1 1 >/dev/null
      took=$(((${EPOCHREALTIME//[.,]/} - start) / 1000))
      least[$name]=$((run == 0 || took < ${least[$name]:-0} ? took : least[$name]))
    done
  done
  printf '%12s' "$workload" "${least[musl]:-}" "${least[mimalloc]:-}" "${least[kerf]:-}" && echo
done
