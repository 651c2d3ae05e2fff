# shellcheck shell=bash
# Other C libraries and the compilers for them, unpacked into one folder. Nothing is installed.

toolchains=$(realpath -m "${TOOLCHAINS:-build/toolchains}")
# Debian's musl-gcc cannot link a static program that is position-independent.
# shellcheck disable=SC2034
static_musl_flags='-Ctarget-feature=+crt-static -Crelocation-model=static -Clink-self-contained=no'

need() {
  command -v "$1" >/dev/null || { echo "$1 is missing: install $2" >&2 && exit 1; }
}

# once NAME COMMAND...: fills the folder NAME by running the command with its path, unless that is done.
once() {
  local folder=$toolchains/$1
  [[ -e $folder.done ]] && return
  rm -rf "$folder" && mkdir -p "$toolchains"
  "$2" "$folder" "${@:3}" >&2
  touch "$folder.done"
}

# from_conda FOLDER PACKAGE...
from_conda() {
  need micromamba "it, for conda-forge's ${*:2}"
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}"
}

# from_debian FOLDER SUITE ARCHITECTURE PACKAGE...: uses the system's mirror, with lists of its own.
from_debian() (
  local mirror apt
  # shellcheck disable=SC2016 # apt expands this.
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
  [[ $mirror ]] || { echo "apt knows no Debian mirror, which ${*:4} must come from" >&2 && exit 1; }
  mkdir -p "$1/apt/lists/partial" && cd "$1/apt" || exit
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $2 main" >sources.list
  apt=(-qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/nonexistent
    -o "Dir::State::Lists=$PWD/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$PWD"
    -o "APT::Architecture=$3" -o "APT::Architectures=$3" -o "APT::Sandbox::User=$(id -un)")
  apt-get "${apt[@]}" update
  apt-get "${apt[@]}" download "${@:4}"
  for package in ./*.deb; do dpkg-deb --extract "$package" "$1"; done
  rm -r "$1/apt"
)

# kernel_headers FOLDER COMPILER: today's, without the C library's that lie beside them.
kernel_headers() {
  local header
  mkdir "$1"
  for header in linux/types.h asm/unistd.h asm-generic/types.h; do
    ln -s "$(dirname "$("$2" -M -include $header -x c /dev/null | grep -om1 "[^ ]*/$header")")" "$1/"
  done
}

# musl_compiler FOLDER ARCHITECTURE COMPILER: Debian's musl, and FOLDER/cc to build with it.
musl_compiler() {
  local machine libraries flags=""
  machine=$("$3" -dumpmachine) && machine=${machine%%-*}
  libraries=$1/usr/lib/$machine-linux-musl
  from_debian "$1" trixie "$2" musl musl-dev
  sed -i -e "s|/usr/|$1/usr/|g" -e "s|-dynamic-linker [^ ]*|-dynamic-linker $libraries/libc.so|" "$libraries/musl-gcc.specs"
  # Rust wants an unwinder. gcc's will link, though it was built for glibc and cannot run.
  echo 'INPUT(-lgcc_eh -lgcc) PROVIDE(_dl_find_object = 0);' | tee "$libraries/libunwind.a" >"$libraries/libgcc_s.so"
  # So is libgcc, whose atomics for AArch64 call into glibc.
  [[ $machine == aarch64 ]] && flags=-mno-outline-atomics
  printf '#!/bin/sh\nexec %s %s -specs %q "$@"\n' "$3" "$flags" "$libraries/musl-gcc.specs" >"$1/cc"
  chmod +x "$1/cc"
}

# rust_with_sources FOLDER: this rustc, as FOLDER/rustc, with the standard library's sources.
rust_with_sources() {
  local version
  read -r _ version _ < <(rustc --version)
  from_conda "$1" --no-deps "rust-src=$version"
  cp --recursive --symbolic-link --no-clobber "$(rustc --print sysroot)/lib" "$1/"
  printf '#!/bin/sh\nexec rustc --sysroot %q "$@"\n' "$1" >"$1/rustc"
  chmod +x "$1/rustc"
}

# use_rust_target TARGET LINKER: has Cargo build the standard library, unless rustup has added it.
use_rust_target() {
  local name=${1//-/_}
  export "CARGO_TARGET_${name^^}_LINKER=$2"
  [[ -d $(rustc --print target-libdir --target "$1") ]] && return
  export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_abort
  # Unlike rustup's, that library would have a constructor for these, and keep all of std alive.
  [[ $1 == aarch64-* ]] && export RUSTFLAGS=-Ctarget-feature=-outline-atomics
  [[ -d $(rustc --print sysroot)/lib/rustlib/src ]] && return
  once rust rust_with_sources
  export RUSTC=$toolchains/rust/rustc
}
