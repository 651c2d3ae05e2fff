#!/usr/bin/env bash
# Checks that kerf.h compiles cleanly in each language, alone and before or after libc's headers.
set -euo pipefail
cd "$(dirname "$0")/../.."

compilers=("${CC:-cc} -x c -std=c99" "${CC:-cc} -x c -std=c17")
if command -v "${CXX:-c++}" >/dev/null; then
  compilers+=("${CXX:-c++} -x c++ -std=c++17")
else
  echo "skipped kerf.h as C++: no compiler"
fi

checked=0
for compiler in "${compilers[@]}"; do
  for order in "kerf.h kerf.h" "kerf.h stdlib.h malloc.h" "stdlib.h malloc.h kerf.h"; do
    for features in -U_GNU_SOURCE -D_GNU_SOURCE; do
      read -ra headers <<<"$order"
      read -ra command <<<"$compiler $features -Iinclude -Wall -Wextra -Wpedantic -Werror -fsyntax-only"
      {
        printf '#include <%s>\n' "${headers[@]}"
        echo 'int main(void) { struct kerf_stats stats = kerf_stats(); return !kerf_version() || !stats.mapped; }'
      } | "${command[@]}" - || { echo "FAILED: $compiler $features with $order" && exit 1; }
      checked=$((checked + 1))
    done
  done
done
echo "kerf.h compiles in $checked settings"
