#!/bin/bash
# dist.sh FOLDER: packs what `make` built as a tarball and, where dpkg is present, as a .deb.
set -euo pipefail

out=$1
: "${VERSION:?}" "${BUILD:=build}"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
umask 022
mkdir -p "$out"

# It works wherever it is unpacked.
tarball() {
    local name
    name=kerf-$VERSION-$(uname -m)-linux
    # shellcheck disable=SC2016 # pkg-config expands this.
    DESTDIR=$stage PREFIX=/$name LIBDIR=/$name/lib PKG_CONFIG_PREFIX='${pcfiledir}/../..' \
        packaging/install.sh install
    tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
    echo "$out/$name.tar.gz"
}

# One entry in Debian's format, with the newest section of CHANGELOG.md.
changelog() {
    local time=${SOURCE_DATE_EPOCH:-$(date -r CHANGELOG.md +%s)}
    printf 'kerf (%s) unstable; urgency=medium\n\n' "$VERSION"
    awk '/^## / { section++; next } section == 1 && NF { sub(/^- /, "* "); print "  " $0 }' CHANGELOG.md
    printf '\n -- %s <>  %s\n' "$(sed -n 's/^Maintainer: //p' packaging/control.in)" "$(date -uR -d "@$time")"
}

deb() {
    local root=$stage/deb architecture glibc
    architecture=$(dpkg --print-architecture)
    DESTDIR=$root PREFIX=/usr LIBDIR=/usr/lib/$(cc -print-multiarch) ZSH_FUNCTIONS=vendor-completions \
        packaging/install.sh install
    gzip -9n "$root"/usr/share/man/man1/*
    changelog | gzip -9n >"$root/usr/share/doc/kerf/changelog.gz"
    cat LICENSE-MIT LICENSE-APACHE >"$root/usr/share/doc/kerf/copyright"
    glibc=$(objdump -p "$BUILD"/kerf "$BUILD"/*.so | grep -o 'GLIBC_[0-9][0-9.]*' | sort -V | tail -n 1)
    mkdir "$root/DEBIAN"
    sed -e "s/@VERSION@/$VERSION/" -e "s/@ARCHITECTURE@/$architecture/" -e "s/@GLIBC@/${glibc#GLIBC_}/" \
        -e "s/@SIZE@/$(du -sk "$root" | cut -f 1)/" packaging/control.in >"$root/DEBIAN/control"
    echo "activate-noawait ldconfig" >"$root/DEBIAN/triggers"
    echo "libkerf 0 kerf (>= $VERSION)" >"$root/DEBIAN/shlibs"
    (cd "$root" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)
    dpkg-deb -Zgzip --root-owner-group --build "$root" "$out/kerf_${VERSION}_$architecture.deb" >/dev/null
    echo "$out/kerf_${VERSION}_$architecture.deb"
}

tarball
if command -v dpkg-deb >/dev/null; then deb; else echo "no .deb: dpkg-deb is not installed" >&2; fi
