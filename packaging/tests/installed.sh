#!/bin/bash
# Tries `make install`, the tarball and the .deb as their users would.
set -euo pipefail
# shellcheck source=packaging/tests/common.sh
source "$(dirname "$0")/common.sh"

run_make() { make --no-print-directory -s -C "$repository" -o all BUILD="${BUILD:-build}" "$@"; }

# Only kerf prints statistics at exit.
uses_kerf() { says 0 "kerf" env KERF_STATS=1 "$@"; }

# try_libraries PREFIX LIBDIR
try_libraries() {
    local -x PKG_CONFIG_LIBDIR=$2/pkgconfig
    local flags
    rm -rf project && cp -r "$tests/cmake" project
    c++ -I"$1/include" -c project/main.cc
    c++ main.o -o plain
    [[ -z $(KERF_STATS=1 ./plain 2>&1) ]] || fail "a program without kerf seems to use it"

    c++ -Wl,--as-needed,--gc-sections main.o -L"$2" -lkerf -o by-hand
    uses_kerf LD_LIBRARY_PATH="$2" ./by-hand
    uses_kerf LD_PRELOAD="$2/libkerf.so.0" ./plain

    read -ra flags < <(pkg-config --define-variable=prefix="$1" --cflags --libs kerf)
    c++ -Wl,--as-needed project/main.cc "${flags[@]}" -o shared
    uses_kerf LD_LIBRARY_PATH="$2" ./shared
    read -ra flags < <(pkg-config --define-variable=prefix="$1" --static --libs kerf)
    c++ -static main.o "${flags[@]}" -o static 2>link.log || fail "$(<link.log)"
    uses_kerf ./static

    cmake -S project -B project/build -DCMAKE_PREFIX_PATH="$1" >/dev/null
    MAKEFLAGS='' cmake --build project/build >/dev/null
    uses_kerf project/build/shared
    uses_kerf project/build/static
}

# finds PREFIX VERSION
finds() {
    echo "find_package(kerf $2 REQUIRED PATHS \"$1\" NO_DEFAULT_PATH)" >versions/find.cmake
    rm -rf versions/build && cmake -S versions -B versions/build
}

try_versions() {
    local version
    version=$(PKG_CONFIG_LIBDIR=$1/lib/pkgconfig pkg-config --modversion kerf)
    mkdir versions
    printf '%s\n' "cmake_minimum_required(VERSION 3.19)" "project(versions NONE)" "include(find.cmake)" >versions/CMakeLists.txt
    for wanted in 0.0.1 "0.0.1...$version" "$version...<99"; do says 0 "" finds "$1" "$wanted"; done
    for wanted in 99 0.0.1...0.0.9 "0.0.1...<$version"; do says 1 "version: $version" finds "$1" "$wanted"; done
}

prefix=$scratch/prefix
mkdir -p "$prefix/share/man/man1"
echo ".TH KERF-OTHER 1" >"$prefix/share/man/man1/kerf-other.1"
run_make install PREFIX="$prefix"
try_command "$prefix/bin/kerf"
try_libraries "$prefix" "$prefix/lib"
try_versions "$prefix"
[[ $(nm -D "$prefix/lib/kerf/libkerf_inspect.so") != *_dl_find_object* ]] || fail "the tools need glibc 2.35"
says 0 "-L$prefix/lib -lkerf" env PKG_CONFIG_LIBDIR="$prefix/lib/pkgconfig" pkg-config --libs kerf
[[ -s $prefix/share/man/man1/kerf-profile.1 && -s $prefix/share/bash-completion/completions/kerf ]] || fail "no manual"
run_make uninstall PREFIX="$prefix"
left=$(find "$prefix" ! -type d)
[[ $left == "$prefix/share/man/man1/kerf-other.1" ]] || fail "uninstall left: $left"
echo "make install works"

run_make install DESTDIR="$scratch/stage d" PREFIX=/opt/kerf LIBDIR=/opt/kerf/lib64
! grep -rl "stage d" "stage d" || fail "DESTDIR is written into those files"
try_command "stage d/opt/kerf/bin/kerf"
run_make uninstall DESTDIR="$scratch/stage d" PREFIX=/opt/kerf LIBDIR=/opt/kerf/lib64
[[ -z $(find "stage d" ! -type d) ]] || fail "uninstall left files under DESTDIR"
says 2 "absolute" run_make install PREFIX=relative
echo "DESTDIR works"

run_make dist DIST="$scratch/dist" >/dev/null
mkdir unpacked && tar -C unpacked --strip-components=1 -xf dist/*.tar.gz
try_command unpacked/bin/kerf
[[ $(PKG_CONFIG_LIBDIR=unpacked/lib/pkgconfig pkg-config --variable=libdir kerf) -ef unpacked/lib ]] || fail "kerf.pc has not moved"
echo "the tarball works"

if command -v dpkg-deb >/dev/null; then
    dpkg-deb --extract dist/*.deb root
    try_command root/usr/bin/kerf
    try_libraries "$scratch/root/usr" "$scratch/root/usr/lib/$(cc -print-multiarch)"
    gzip -d root/usr/share/doc/kerf/changelog.gz
    if command -v dpkg-parsechangelog >/dev/null; then
        [[ $(dpkg-parsechangelog -l root/usr/share/doc/kerf/changelog -S Version 2>&1) == $(dpkg-deb --field dist/*.deb Version) ]] ||
            fail "the changelog is not in Debian's format"
    fi
    echo "the .deb works"
fi
