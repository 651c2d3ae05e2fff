#!/usr/bin/env bash
# Runs the tests on another processor or C library.
#
#   platform.sh aarch64|musl-x86_64|musl-aarch64|glibc-VERSION [PATTERN]
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=toolchains.sh
source scripts/test/toolchains.sh

platform=${1:?the platform} pattern=${2:-}
build=build/$platform
status=0

run_make() { make --no-print-directory BUILD="$build" ONLY="$pattern" "$@" || status=1; }

# The linker's flags for a program that runs on the glibc in a folder.
on_glibc_in() { echo "-Wl,--dynamic-linker=$(echo "$1"/ld-linux-*.so.?),--disable-new-dtags,-rpath,$1"; }

emulate_aarch64() {
  need aarch64-linux-gnu-gcc g++-aarch64-linux-gnu
  need qemu-aarch64 qemu-user
  export TEST_EMULATOR=qemu-aarch64 TEST_TIMEOUT=${TEST_TIMEOUT:-300}
}

test_aarch64() {
  local settings=(TARGET=aarch64-unknown-linux-gnu CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++)
  emulate_aarch64
  use_rust_target aarch64-unknown-linux-gnu aarch64-linux-gnu-gcc
  export CARGO_TARGET_DIR=$PWD/$build/target QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
  run_make test-library test-crate test-c "${settings[@]}"

  echo "On a glibc that is built with branch protection:"
  once trixie-arm64 from_debian trixie arm64 libc6 libstdc++6 libgcc-s1
  ln -sfT usr/lib/aarch64-linux-gnu "$toolchains/trixie-arm64/lib"
  QEMU_LD_PREFIX=$toolchains/trixie-arm64 run_make test-c "${settings[@]}" ONLY=branch_protection
}

test_musl() {
  local compiler=gcc architecture=amd64
  if [[ $1 == aarch64 ]]; then
    compiler=aarch64-linux-gnu-gcc architecture=arm64
    emulate_aarch64
  fi
  once "$platform" musl_compiler $architecture $compiler
  once "kernel-$1" kernel_headers $compiler
  use_rust_target "$1-unknown-linux-musl" "$toolchains/$platform/cc"
  export CARGO_TARGET_DIR=$PWD/$build/target
  run_make test-library test-crate test-c TARGET="$1-unknown-linux-musl" CC="$toolchains/$platform/cc" CXX=none \
    TEST_CFLAGS="-isystem $toolchains/kernel-$1"
}

# The libraries are the very files that `make` built.
test_glibc() {
  local -A debian=([2.41]=trixie [latest]=sid)
  local root=$toolchains/$platform/x86_64-conda-linux-gnu/sysroot tools=$toolchains/gcc/bin/x86_64-conda-linux-gnu
  make --no-print-directory libraries
  mkdir -p "$build" && cp --no-dereference build/libkerf.{so,so.0,a} "$build/"
  if [[ ${debian[$1]:-} ]]; then
    once "$platform" from_debian "${debian[$1]}" amd64 libc6
    run_make test-c WAYS="${WAYS:-preloaded shared archive}" \
      TEST_LDFLAGS="$(on_glibc_in "$toolchains/$platform/usr/lib/x86_64-linux-gnu")"
  else
    once "$platform" from_conda "sysroot_linux-64=$1"
    once gcc from_conda gxx_impl_linux-64=12 sysroot_linux-64=2.17
    once kernel-x86_64 kernel_headers gcc
    run_make test-c CC="$tools-gcc" CXX="$tools-g++" TEST_CFLAGS="--sysroot=$root -isystem $toolchains/kernel-x86_64" \
      TEST_LDFLAGS="--sysroot=$root $(on_glibc_in "$root/lib64"),-rpath,$toolchains/gcc/lib"
  fi
}

echo "== $platform"
case $platform in
aarch64) test_aarch64 ;;
musl-x86_64 | musl-aarch64) test_musl "${platform#musl-}" ;;
glibc-*) test_glibc "${platform#glibc-}" ;;
*) echo "$platform is no platform: see the top of $0" >&2 && exit 2 ;;
esac
exit $status
