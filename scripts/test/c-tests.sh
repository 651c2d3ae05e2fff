#!/usr/bin/env bash
# Runs the C tests in parallel: each case of each program, in each way that applies to it.
#
#   c-tests.sh BUILD "WAY..." [PATTERN]    PATTERN is a regular expression over "way program case"
set -euo pipefail

build=$(realpath "${1:?the build folder}")
read -ra ways <<<"${2:?the ways to run}"
pattern=${3:-}

# Sets the array `command` to what starts a test program.
locate() {
  local folder=${1/glibc/preloaded}
  command=(${TEST_EMULATOR:+"$TEST_EMULATOR"} "$build/c-tests/$folder/$2")
}

list_cases() {
  local way source program
  for way in "${ways[@]}"; do
    for source in "$(dirname "$0")"/../../c-tests/*.c{,c}; do
      program=$(basename "${source%.*}")
      [[ $source == *.cc && ! -e $build/c-tests/preloaded/$program ]] && continue
      locate "$way" "$program"
      "${command[@]}" list "$way" | sed "s/^/$way $program /" || return
    done
  done
}

# Explains anything but success on stderr, and prints the verdict.
run_case() {
  local output status=0
  locate "$1" "$2"
  output=$("${command[@]}" run "$1" "$3" 2>&1) || status=$?
  case $status in
  0) echo passed ;;
  77) echo "skipped $*: $output" >&2 && echo skipped ;;
  *) printf 'FAILED %s\n    %s\n' "$*" "${output//$'\n'/$'\n'    }" >&2 && echo failed ;;
  esac
}

export build
export -f locate run_case
cases=$(list_cases)
cases=$(grep -E -- "$pattern" <<<"$cases") || { echo "no case matches $pattern" >&2 && exit 2; }
# Many cases sleep while they wait for memory to go back, so there are more jobs than cores.
verdicts=$(xargs -L 1 -P $(($(nproc) + 2)) bash -c 'run_case "$@"' _ <<<"$cases")

count() { grep -cx "$1" <<<"$verdicts" || true; }
echo "$(count passed) passed, $(count failed) failed, $(count skipped) skipped"
[[ $(count failed) == 0 ]]
