//! What is known of the C and C++ libraries: their files, their functions' names, and their blocks.

use crate::symbols::Frame;
use kerf_records::check::Origin;

/// Valgrind's name for whatever calls `main`.
pub const BELOW_MAIN: &str = "(below main)";

fn is_named(module: &str, starts: &[&str]) -> bool {
    let name = module.rsplit('/').next().unwrap_or_default();
    starts.iter().any(|start| name.starts_with(start))
}

pub fn is_c_library(module: &str) -> bool {
    is_named(
        module,
        &[
            "libc.so",
            "libc-2.",
            "libpthread",
            "libdl.",
            "libdl-",
            "ld-",
        ],
    )
}

/// Whether a function works on strings or bytes, and so makes no system call.
pub fn is_string_function(name: &str) -> bool {
    const STARTS: [&str; 7] = ["mem", "rawmem", "str", "stp", "wcs", "wcp", "wmem"];
    STARTS.iter().any(|start| name.starts_with(start)) || name.ends_with("bzero")
}

/// One name for a function of the C library, which has several: for its own use, for each
/// processor, for each version and for `_FORTIFY_SOURCE`.
pub fn plain(symbol: &str) -> &str {
    const VARIANTS: [&str; 12] = [
        "_sse", "_ssse3", "_avx", "_evex", "_erms", "_chk", "_generic", "_asimd", "_simd", "_sve",
        "_mops", "_a64fx",
    ];
    let mut name = symbol.split('@').next().unwrap_or_default();
    if name.starts_with("_Z") || name.starts_with("_R") {
        return name;
    }
    for prefix in [
        "__GI_",
        "__libc_",
        "_IO_new_",
        "_IO_",
        "__isoc99_",
        "__isoc23_",
    ] {
        name = name.strip_prefix(prefix).unwrap_or(name);
    }
    name = name.trim_start_matches('_');
    if symbol.starts_with("__") {
        let starts = VARIANTS.iter().filter_map(|variant| name.find(variant));
        name = &name[..starts.min().unwrap_or(name.len())];
    }
    match name {
        "index" => "strchr",
        "rindex" => "strrchr",
        "bcmp" | "memcmpeq" => "memcmp",
        "memcpy" => "memmove",
        "clone3" | "thread_start" => "clone",
        "start_main" | "start_main_impl" | "start_call_main" => BELOW_MAIN,
        "open64" | "openat64" | "fopen64" | "pread64" | "pwrite64" | "stat64" | "lstat64" => {
            &name[..name.len() - "64".len()]
        }
        _ => name,
    }
}

/// What the C library has detected, if this is the stack of an `abort` by one of its own checks.
pub fn find_abort_cause(stack: &[Frame]) -> Option<&'static str> {
    let inside = stack.iter().take_while(|frame| is_c_library(&frame.module));
    inside
        .filter_map(|frame| frame.symbol.as_deref())
        .find_map(|symbol| match symbol {
            _ if symbol.ends_with("__stack_chk_fail") => {
                Some("the stack protector found an array in this frame overrun")
            }
            _ if symbol.ends_with("__chk_fail") => {
                Some("_FORTIFY_SOURCE stopped a call that would overrun its buffer")
            }
            _ => None,
        })
}

/// Whether a block that is in use at exit is one that the program could not have freed, such as
/// the buffer of `stdout`. Valgrind has the libraries free these before it looks.
pub fn keeps_for_itself(origin: Origin, allocated: &[Frame]) -> bool {
    /// Their results are the caller's to release.
    const GIVERS: [&str; 27] = [
        "strdup",
        "strndup",
        "wcsdup",
        "asprintf",
        "vasprintf",
        "getline",
        "getdelim",
        "realpath",
        "canonicalize_file_name",
        "getcwd",
        "get_current_dir_name",
        "fopen",
        "fdopen",
        "popen",
        "tmpfile",
        "fmemopen",
        "open_memstream",
        "opendir",
        "fdopendir",
        "scandir",
        "glob",
        "regcomp",
        "getaddrinfo",
        "newlocale",
        "iconv_open",
        "backtrace_symbols",
        "tsearch",
    ];
    let is_runtime = |frame: &&Frame| {
        is_c_library(&frame.module) || is_named(&frame.module, &["libstdc++.", "libgcc_s."])
    };
    let is_giver =
        |frame: &Frame| (frame.symbol.as_deref()).is_some_and(|name| GIVERS.contains(&plain(name)));
    let inside = &allocated[..allocated.iter().take_while(is_runtime).count()];
    !origin.is_new() && inside.last().is_some_and(|entry| !is_giver(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_functions_names_agree() {
        for (one, other) in [
            ("__strlen_evex", "strlen"),
            ("__strchr_avx2_rtm", "index"),
            ("__memmove_avx_unaligned_erms", "memcpy@@GLIBC_2.14"),
            ("__GI___libc_write", "write"),
            ("_IO_new_file_xsputn", "_IO_file_xsputn@@GLIBC_2.2.5"),
            ("__clone3", "clone"),
            ("__libc_start_call_main", "(below main)"),
            ("___snprintf_chk", "snprintf"),
        ] {
            assert_eq!(plain(one), plain(other));
        }
        for own in ["blend_avx2", "parse_generic", "_ZN1a4sizeEv"] {
            assert_eq!(plain(own), own);
        }
    }
}
