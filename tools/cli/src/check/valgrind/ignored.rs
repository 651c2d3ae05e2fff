//! The flags of Valgrind 3.27 that tune its own machinery or its verbosity, and change no verdict here.

const NAMES: &str = "\
    allow-mismatched-debuginfo aspace-minaddr avg-transtab-entry-size child-silent-after-fork \
    command-line-only core-redzone-size debug-dump debuginfo-server default-suppressions \
    demangle dsymutil dump-error enable-debuginfod error-limit error-markers \
    expensive-definedness-checks extra-debuginfo-path fair-sched free-fill freelist-big-blocks \
    fullpath-after ignore-range-below-sp ignore-ranges input-fd keep-debuginfo keep-stacktraces \
    kernel-variant launched-with-multi leak-check-heuristics leak-resolution main-stacksize \
    malloc-fill max-guard-pages max-stackframe max-threads merge-recursive-frames modify-fds \
    num-transtab-sectors partial-loads-ok profile-flags profile-heap profile-interval \
    progress-interval px-default px-file-backed read-inline-info read-var-info \
    realloc-zero-bytes-frees redzone-size require-text-symbol resync-filter run-cxx-freeres \
    run-libc-freeres sanity-level scheduling-quantum show-below-main show-emwarns \
    show-error-list show-realloc-size-zero sigill-diagnostics sim-hints smc-check \
    soname-synonyms stats sym-offsets time-stamp trace-cfi trace-flags trace-malloc \
    trace-notabove trace-notbelow trace-redir trace-sched trace-signals trace-symtab \
    trace-symtab-patt trace-syscalls unw-stack-scan-frames unw-stack-scan-thresh \
    valgrind-stacksize vex-guest-chase vex-guest-max-insns vex-iropt-fold-expr vex-iropt-level \
    vex-iropt-precise-memory-exns vex-iropt-register-updates vex-iropt-unroll-thresh \
    vex-iropt-verbosity vex-regalloc-version vgdb vgdb-error vgdb-poll vgdb-prefix \
    vgdb-shadow-registers vgdb-stop-at wait-for-gdb workaround-gcc296-bugs \
    xtree-compress-strings xtree-leak-file xtree-memory-file";

/// Without their dashes. Each takes a value.
pub fn list_names() -> impl Iterator<Item = &'static str> {
    NAMES.split_whitespace()
}
