#!/usr/bin/env bash
# Checks what libkerf.so needs, imports and exports, and how it asks to be loaded.
set -euo pipefail

library=${1:?the path of libkerf.so}
header=$(dirname "$0")/../../include/kerf.h
status=0

expect() {
  diff -u --label "expected $1" --label "$library" <(xargs -rn1 <<<"$2" | sort -u) <(xargs -rn1 <<<"$3" | sort -u) || status=1
}

dynamic=$(LC_ALL=C readelf --dynamic --wide "$library")
entries() { sed -n "s/.*($1).*\[\(.*\)\]/\1/p" <<<"$dynamic"; }
symbols() { readelf --dyn-syms --wide "$library" | awk "\$1 ~ /^[0-9]+:/ && \$5 != \"LOCAL\" && $1 { sub(/@.*/, \"\", \$8); print \$8 }"; }

if [[ $(entries NEEDED) == *libc.so.6* ]]; then
  c_library=libc.so.6 aliases=$(echo __libc_{malloc,calloc,realloc,free,memalign,valloc,pvalloc,mallinfo,mallopt})
else
  c_library=$(entries NEEDED | grep -xE 'libc\.so|libc\.musl-.*') aliases=
fi

expect SONAME libkerf.so.0 "$(entries SONAME)"
expect "libraries besides the loader" "$c_library" "$(entries NEEDED | grep -v '^ld-linux')"
expect flags "INITFIRST NODELETE" "$(grep -oE 'INITFIRST|NODELETE|TEXTREL' <<<"$dynamic")"

imports=$(symbols "\$7 == \"UND\"")
expect "imports that allocate, take the loader's lock or install a handler" "" \
  "$(grep -xE '__tls_get_addr|__cxa_thread_atexit_impl|dl(open|addr|sym)|fopen(64)?|opendir|sigaction' <<<"$imports" || true)"

# These appear if any panic can be reached, as that keeps most of std.
expect "versions after glibc 2.17" "" "$(readelf --version-info "$library" | grep -oE 'GLIBC_2\.(1[89]|[2-9][0-9])' || true)"

# These read their caller's address from the top of the stack.
if [[ $(uname -m) == x86_64 ]] && readelf --file-header "$library" | grep -q X86-64; then
  for name in malloc _Znwm _Znam; do
    start=0x$(readelf --dyn-syms --wide "$library" | awk -v name=$name '$8 == name { print $2 }')
    code=$(objdump -d --start-address="$start" --stop-address=$((start + 200)) "$library")
    expect "first use of the stack in $name" mov "$(grep -m1 -E 'push|%rsp' <<<"$code" | awk -F '\t' '{ print $3 }' | cut -d' ' -f1)"
  done
fi

expect exports "
  malloc calloc realloc free malloc_usable_size reallocarray cfree free_sized free_aligned_sized
  aligned_alloc posix_memalign memalign valloc pvalloc
  mallopt malloc_trim mallinfo mallinfo2 malloc_stats malloc_info mcheck mcheck_pedantic mcheck_check_all mprobe
  $(echo _Zn{w,a}m{,St11align_val_t}{,RKSt9nothrow_t} _Zd{l,a}Pv{{,m}{,St11align_val_t},{,St11align_val_t}RKSt9nothrow_t})
  __libc_start_main $aliases
  $(grep -oP '\bkerf_(?!inline_)\w+(?=\()' "$header")" "$(symbols "\$7 != \"UND\"")"

[[ $status == 0 ]] && echo "$library has the expected needs, imports and exports"
