#!/usr/bin/env bash
# Turns rustc's static library into one object that shows only the shared library's symbols.
# Any reference to it then brings in the whole allocator, and its Rust clashes with no other.
set -euo pipefail

rust_archive=$1 shared_library=$2 output=$3
read -ra compiler <<<"${CC:-cc}"
tool() { "$("${compiler[@]}" -print-prog-name="$1")" "${@:2}"; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

tool nm --dynamic --defined-only --format=just-symbols "$shared_library" |
  grep -vx __libc_start_main >"$work/exports"
mapfile -t roots < <(sed 's/^/--undefined=/' "$work/exports")
tool ld --relocatable --gc-sections "${roots[@]}" -o "$work/kerf.o" "$rust_archive"
# A program may have its own operators, and its own functions with these names.
grep -E '^(_Z|mcheck|mprobe|reallocarray|free_)' "$work/exports" >"$work/weak"
# Nothing in kerf unwinds, so the linker need not find an unwinder for what is left of std.
echo '_Unwind_*' >>"$work/weak"
tool objcopy --wildcard --keep-global-symbols="$work/exports" --weaken-symbols="$work/weak" --strip-debug \
  --remove-section=.llvmbc --remove-section=.llvmcmd "$work/kerf.o"
rm -f "$output"
tool ar rcsD "$output" "$work/kerf.o"
