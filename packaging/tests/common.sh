# shellcheck shell=bash
# What the packaging tests share. They work in a scratch folder, outside the checkout.

tests=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
repository=$(realpath "$tests/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset KERF_LIBRARY_DIR LD_LIBRARY_PATH
export XDG_CACHE_HOME=$scratch/cache
cd "$scratch" || exit

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# says STATUS TEXT COMMAND...
says() {
    local output status=0
    output=$("${@:3}" 2>&1) || status=$?
    [[ $status == "$1" && $output == *"$2"* ]] || fail "${*:3}: expected status $1 and '$2', got $status and: $output"
}

# try_command KERF
try_command() {
    cc -g -fno-builtin -o leaks "$tests/leaks.c"
    cc -o owner "$repository/tools/cli/tests/programs/owner.c"
    cc -fno-builtin -Wl,-z,now -o resolver "$repository/tools/cli/tests/programs/resolver.c"
    says 0 libkerf.so "$1" run -- ./owner
    says 0 "" "$1" run -- ./resolver
    says 0 "lose_a_block  leaks.c" "$1" profile -- ./leaks
    says 23 lose_a_block "$1" check -- ./leaks
}
