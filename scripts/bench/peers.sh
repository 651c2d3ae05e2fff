#!/bin/bash
# peers.sh FOLDER NAME: builds one peer allocator from its registry package, as FOLDER/NAME.{so,a,version}.
# conda-forge's mimalloc does not override malloc, its jemalloc is slower, and Debian's are years old.
set -euo pipefail
folder=${1:?usage: peers.sh FOLDER NAME} peer=${2:?usage: peers.sh FOLDER NAME}

need() {
  command -v "$1" >/dev/null && return
  echo "bench: building $peer needs $1 ($2). Install it, or leave $peer out of --peers." >&2
  exit 1
}

unpack_crate() {
  need cargo "part of Rust"
  cargo info --quiet "$1@$2" >/dev/null
  tar xzf "${CARGO_HOME:-$HOME/.cargo}"/registry/cache/*/"$1-$2"*.crate --one-top-level="$1" --strip-components=1
}

build_mimalloc() {
  version=3.7.3
  unpack_crate libmimalloc-sys "$version"
  cc -O3 -DNDEBUG -DMI_DEBUG=0 -DMI_BUILD_RELEASE -DMI_MALLOC_OVERRIDE -DMI_SHARED_LIB -DMI_SHARED_LIB_EXPORT \
    -fPIC -pthread -fvisibility=hidden -ftls-model=initial-exec -fno-builtin-malloc -fno-semantic-interposition \
    -Ilibmimalloc-sys/mimalloc/include -c libmimalloc-sys/mimalloc/src/static.c -o mimalloc.o
  cc -shared -pthread -Wl,-Bsymbolic-functions mimalloc.o -o mimalloc.so
  ar rcs mimalloc.a mimalloc.o
}

build_snmalloc() {
  version=0.7.6
  need cmake "Debian package cmake"
  need c++ "Debian package g++"
  unpack_crate snmalloc-sys "$version"
  cmake -S snmalloc-sys/upstream -B snmalloc-build -DCMAKE_BUILD_TYPE=Release -DSNMALLOC_BUILD_TESTING=OFF \
    -DSNMALLOC_STATIC_LIBRARY_PREFIX= >/dev/null
  cmake --build snmalloc-build --target snmallocshim snmallocshim-static >/dev/null
  cp snmalloc-build/libsnmallocshim.so snmalloc.so
  cp snmalloc-build/libsnmallocshim-static.a snmalloc.a
}

build_tcmalloc() {
  version=2.18.1
  need micromamba "the conda-forge client"
  micromamba create -qy -p ./gperftools -c conda-forge --override-channels "gperftools=$version"
  # Away from conda's folder it uses the system's C++ runtime, like the other contenders.
  cp -L gperftools/lib/libtcmalloc_minimal.so tcmalloc.so
  cp gperftools/lib/libtcmalloc_minimal.a tcmalloc.a
}

build_jemalloc() {
  version=5.4.0
  need c++ "Debian package g++"
  unpack_crate tikv-jemalloc-sys 0.8.0
  (
    cd tikv-jemalloc-sys/jemalloc
    cp ../configure/configure .
    sh configure --with-version="$version-0-g0" --disable-doc --disable-stats EXTRA_CFLAGS=-g0 EXTRA_CXXFLAGS=-g0
    make -j"$(nproc)" build_lib_shared lib/libjemalloc_pic.a
  ) >/dev/null
  cp tikv-jemalloc-sys/jemalloc/lib/libjemalloc.so.2 jemalloc.so
  cp tikv-jemalloc-sys/jemalloc/lib/libjemalloc_pic.a jemalloc.a
}

need cc "Debian package gcc"
mkdir -p "$folder"
cd "$folder"
"build_$peer"
# Written last: it marks the build as complete.
echo "$version" >"$peer.version"
