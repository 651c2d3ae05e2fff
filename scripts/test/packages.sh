#!/usr/bin/env bash
# packages.sh NAME...: installs those of these Debian packages that are missing. A package counts as
# present if a command has its name, so other systems need only have the commands.
set -euo pipefail

missing=()
for name in "$@"; do
  command -v "$name" >/dev/null ||
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$name" 2>&1) == installed ]] ||
    missing+=("$name")
done
[[ ${#missing[@]} == 0 ]] && exit

echo "the tests need ${missing[*]}" >&2
command -v apt-get >/dev/null || exit 1
as_root=()
[[ $EUID == 0 ]] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
