#!/usr/bin/env bash
# Runs each script in apps/ on glibc and then on kerf. Both must succeed and print the same.
#
#   apps.sh LIBRARY [PATTERN]
set -euo pipefail

apps=$(realpath "$(dirname "$0")/apps")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# PostgreSQL and nginx give up root, and must still reach the library.
chmod 755 "$scratch"
install -m 755 "${1:?the path of libkerf.so}" "$scratch/libkerf.so"

# Both runs use one folder name, as compilers record it.
run() {
  local script=$1 heap=$2 library=$3
  rm -rf "$scratch/work" && mkdir -m 755 "$scratch/work"
  (cd "$scratch/work" && LIBRARY=$library timeout 600 bash "$script") >"$scratch/$heap.out" 2>"$scratch/$heap.err" </dev/null
}

judge() {
  local status=0
  run "$1" glibc "" || status=$?
  if [[ $status != 0 ]]; then
    tail -n 20 "$scratch/glibc.err"
    return "$status"
  fi
  run "$1" kerf "$scratch/libkerf.so" || { echo "only on kerf:" && tail -n 20 "$scratch"/kerf.{out,err} && return 1; }
  [[ -s $scratch/glibc.out ]] || { echo "it printed nothing" && return 1; }
  grep -q '^kerf: .*live' "$scratch/kerf.err" || { echo "kerf was not loaded" && return 1; }
  diff "$scratch"/{glibc,kerf}.out
}

passed=0 failed=0 skipped=0
for script in "$apps"/*.sh; do
  name=$(basename "$script" .sh)
  [[ $name =~ ${2:-} ]] || continue
  status=0
  why=$(judge "$script") || status=$?
  case $status in
  0) passed=$((passed + 1)) && echo "passed $name" ;;
  77) skipped=$((skipped + 1)) && echo "skipped $name: $why" ;;
  *) failed=$((failed + 1)) && printf 'FAILED %s\n%s\n' "$name" "$why" ;;
  esac
done
echo "$passed passed, $failed failed, $skipped skipped"
[[ $failed == 0 && $passed != 0 ]]
