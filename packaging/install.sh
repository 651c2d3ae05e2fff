#!/bin/bash
# install.sh install|uninstall: puts what `make` built under $DESTDIR$PREFIX, or takes it away.
set -euo pipefail

action=$1
: "${VERSION:?}" "${PREFIX?}" "${LIBDIR:?}" "${DESTDIR:=}" "${BUILD:=build}"
if [[ $PREFIX/ != /* || $LIBDIR != /* ]]; then
    echo "PREFIX and LIBDIR must be absolute paths, not '$PREFIX' and '$LIBDIR'" >&2
    exit 2
fi
# Where the command looks for its libraries, whatever LIBDIR is.
private=$PREFIX/lib/kerf
cmake=$LIBDIR/cmake/kerf
docs=$PREFIX/share/doc/kerf
manual=$PREFIX/share/man/man1
umask 022

relative() { realpath --canonicalize-missing --relative-to="$DESTDIR$1/" "$DESTDIR$2"; }

# copy MODE FILE PATH
copy() {
    if [[ $action == install ]]; then install -DT -m "$1" "$2" "$DESTDIR$3"; else rm -f "$DESTDIR$3"; fi
}

# generate PATH COMMAND...
generate() {
    if [[ $action == install ]]; then "${@:2}" | copy 644 /dev/stdin "$1"; else rm -f "$DESTDIR$1"; fi
}

# link TARGET PATH
link() {
    if [[ $action == install ]]; then ln -sfT "$1" "$DESTDIR$2"; else rm -f "$DESTDIR$2"; fi
}

fill() {
    local text
    text=$(<"packaging/$1.in")
    text=${text//@VERSION@/"$VERSION"}
    text=${text//@PREFIX@/"${PKG_CONFIG_PREFIX:-${PREFIX// /\\ }}"}
    text=${text//@PREFIX_TO_LIBDIR@/"$(relative "$PREFIX" "$LIBDIR")"}
    text=${text//@LIBDIR_TO_HEADERS@/"$(relative "$LIBDIR" "$PREFIX/include")"}
    printf '%s\n' "$text"
}

copy 755 "$BUILD"/kerf "$PREFIX/bin/kerf"
copy 644 "$BUILD"/libkerf.so "$LIBDIR/libkerf.so.$VERSION"
link "libkerf.so.$VERSION" "$LIBDIR/libkerf.so.0"
link libkerf.so.0 "$LIBDIR/libkerf.so"
copy 644 "$BUILD"/libkerf.a "$LIBDIR/libkerf.a"
copy 644 "$BUILD"/libkerf_inspect.so "$private/libkerf_inspect.so"
link "$(relative "$private" "$LIBDIR")/libkerf.so.0" "$private/libkerf.so.0"
for header in include/*; do copy 644 "$header" "$PREFIX/$header"; done
for page in README.md CHANGELOG.md LICENSE-* docs/*.*; do
    if [[ -f $page ]]; then copy 644 "$page" "$docs/$page"; fi
done

generate "$LIBDIR/pkgconfig/kerf.pc" fill kerf.pc
generate "$cmake/kerfConfig.cmake" fill kerfConfig.cmake
generate "$cmake/kerfConfigVersion.cmake" fill kerfConfigVersion.cmake
generate "$PREFIX/share/bash-completion/completions/kerf" "$BUILD"/kerf completions bash
generate "$PREFIX/share/zsh/${ZSH_FUNCTIONS:-site-functions}/_kerf" "$BUILD"/kerf completions zsh
generate "$PREFIX/share/fish/vendor_completions.d/kerf.fish" "$BUILD"/kerf completions fish

if [[ $action == install ]]; then
    "$BUILD"/kerf manual "$DESTDIR$manual"
else
    # Known by their first heading, so that neither a build is needed nor another program's page lost.
    for page in "$DESTDIR$manual"/kerf{,-*}.1; do
        if grep -qs '^\.TH .* "Kerf Manual"' "$page"; then rm "$page"; fi
    done
    for folder in "$private" "$cmake" "$docs/docs" "$docs"; do
        if [[ -d $DESTDIR$folder ]]; then rmdir --ignore-fail-on-non-empty "$DESTDIR$folder"; fi
    done
fi

# The loader finds libraries in its own folders only through its cache.
if [[ -z $DESTDIR && $EUID == 0 ]] && grep -qF "$LIBDIR:" <(/sbin/ldconfig -NXv 2>/dev/null | grep '^/'); then
    /sbin/ldconfig
fi
