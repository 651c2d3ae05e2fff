//! Another allocator in the process, whose `malloc` kerf hides.
//!
//! A call that still reached it would mix its blocks with kerf's: one to a name that kerf does not
//! export, or one from an `RTLD_DEEPBIND` plugin. So its symbols are rebound to kerf's functions.
//! kerf exports no additional name, and a program that probes for one finds it only if that
//! allocator is loaded.

mod extensions;

use super::cxx::Form;
use crate::api::jemalloc;
use crate::sys::elf::{self, Object, Symbols};
use crate::toolbox::pool::Host;

pub fn is_allocator(symbols: &Symbols) -> bool {
    symbols.defines("malloc")
}

/// Rebinds each allocator that comes after kerf and before the C library. `exports` lists kerf's
/// functions under glibc's names.
pub fn take_over<A: Host>(libc: &Symbols, exports: &[(&str, *const ())]) {
    let mut is_after_kerf = false;
    elf::find_map(|object| {
        if object == libc.object {
            return Some(());
        }
        if is_after_kerf && let Some(allocator) = object.symbols().filter(is_allocator) {
            let find_target = |name: &str| find_replacement::<A>(name, &allocator, libc, exports);
            // SAFETY: each replacement has the contract of its name, and is never unloaded.
            unsafe { allocator.rebind(&find_target) };
        }
        is_after_kerf |= object.holds_kerf();
        None
    });
}

/// The address that replaces the symbol `name` of `allocator`.
///
/// mimalloc's `mi_` functions are not replaced. They take and return blocks of first-class heaps,
/// which kerf lacks, so they are consistent only if all of them stay on mimalloc.
#[cold]
#[inline(never)]
fn find_replacement<A: Host>(
    name: &str,
    allocator: &Symbols,
    libc: &Symbols,
    exports: &[(&str, *const ())],
) -> Option<usize> {
    let find_export = |name: &str| exports.iter().find(|export| export.0 == name);
    if let Some(operator_name) = get_operator_name(name) {
        return find_operator(operator_name);
    }
    let function = match name {
        "strdup" | "strndup" | "wcsdup" | "realpath" => return libc.address(name),
        "mallocx" => jemalloc::mallocx::<A> as *const (),
        "rallocx" => jemalloc::rallocx::<A> as _,
        // `xallocx` may decline to resize, and then returns the current size.
        "sallocx" | "xallocx" => extensions::sallocx::<A> as _,
        "dallocx" | "sdallocx" => jemalloc::dallocx::<A> as _,
        "nallocx" if allocator.defines("mallocx") => jemalloc::nallocx as _,
        // Without `mallocx`, `nallocx` describes `malloc`.
        "nallocx" | "tc_nallocx" | "malloc_good_size" => extensions::malloc_good_size as _,
        "reallocf" => extensions::reallocf::<A> as _,
        "reallocarr" => extensions::reallocarr::<A> as _,
        "_aligned_malloc" => extensions::aligned_malloc::<A> as _,
        _ if name.ends_with("Implementation16GetAllocatedSizeEPKv") => {
            extensions::get_allocated_size::<A> as _
        }
        _ => find_export(get_glibc_name(name))?.1,
    };
    Some(function.addr())
}

/// The name of glibc's function with the same contract, if there is one, and otherwise no such name.
fn get_glibc_name(name: &str) -> &str {
    match name {
        "vfree" => "free",
        "__posix_memalign" => "posix_memalign",
        "tc_malloc_skip_new_handler" => "malloc",
        "malloc_size" | "tc_malloc_size" | "MallocExtension_GetAllocatedSize" => {
            "malloc_usable_size"
        }
        _ => (name.strip_prefix("tc_"))
            .or_else(|| name.strip_prefix("__libc_"))
            .unwrap_or(name),
    }
}

/// The mangled name of the C++ operator that `name` is, or that tcmalloc exports as `name`.
fn get_operator_name(name: &str) -> Option<&'static str> {
    let Some(suffix) = name.strip_prefix("tc_") else {
        let mut names = Form::all().map(|(_, mangled_name)| mangled_name);
        return name
            .starts_with("_Z")
            .then(|| names.find(|&other| other == name))?;
    };
    let mut form = Form::NEW;
    for word in suffix.as_bytes().split(|&byte| byte == b'_') {
        form = form.with(match word {
            b"new" => Form::NEW,
            b"newarray" => Form::ARRAY,
            b"delete" => Form::DELETE,
            b"deletearray" => Form::DELETE.with(Form::ARRAY),
            b"sized" => Form::SIZED,
            b"aligned" => Form::ALIGNED,
            b"nothrow" => Form::NOTHROW,
            _ => return None,
        });
    }
    let (_, mangled_name) = Form::all().find(|(other, _)| other.index() == form.index())?;
    Some(mangled_name)
}

/// kerf's operator if kerf is a shared library, and otherwise the C++ library's, which calls
/// `malloc`. Never the program's, which may forward to the symbol that is being rebound.
fn find_operator(mangled_name: &str) -> Option<usize> {
    let is_shared_kerf = |object: Object| object.holds_kerf() && !elf::kerf_is_in_the_program();
    elf::find_map(|object| {
        let symbols = object.symbols()?;
        let is_candidate = is_shared_kerf(object) || super::cxx::is_cxx_library(&symbols);
        is_candidate.then(|| symbols.address(mangled_name))?
    })
}
