//! The program's own `malloc` and its kin, for the calls that the C and C++ libraries build on them.
//!
//! Each function here is the program's if it has one, and otherwise the allocator's.

use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::api::{Allocator, c};
use crate::sys::elf;

const UNKNOWN: usize = 0;
const NOT_REPLACED: usize = 1;

const NAMES: [&str; 4] = ["malloc", "aligned_alloc", "realloc", "free"];
static ADDRESSES: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(UNKNOWN) }; _];

#[derive(Clone, Copy)]
enum Function {
    Malloc,
    AlignedAlloc,
    Realloc,
    Free,
}

/// Finds the definitions that the loader prefers to kerf's. A forked child could not ask safely.
#[cold]
#[inline(never)]
pub fn find() {
    let mut found = [None; NAMES.len()];
    elf::find_map(|object| {
        if object.holds_kerf() {
            return Some(());
        }
        let symbols = object.symbols()?;
        for (found, name) in found.iter_mut().zip(NAMES) {
            *found = found.or_else(|| symbols.address(name));
        }
        None
    });
    for (address, found) in ADDRESSES.iter().zip(found) {
        address.store(found.unwrap_or(NOT_REPLACED), Relaxed);
    }
}

impl Function {
    #[inline(always)]
    fn is_kerfs(self) -> bool {
        ADDRESSES[self as usize].load(Relaxed) == NOT_REPLACED
    }

    fn replacement(self) -> Option<usize> {
        if ADDRESSES[self as usize].load(Relaxed) == UNKNOWN {
            find();
        }
        (!self.is_kerfs()).then(|| ADDRESSES[self as usize].load(Relaxed))
    }
}

/// Whether the C++ library's operators would call anything of the program's.
pub fn is_any() -> bool {
    let called = [Function::Malloc, Function::AlignedAlloc, Function::Free];
    called
        .into_iter()
        .any(|function| function.replacement().is_some())
}

pub fn malloc<A: Allocator>(size: usize) -> Option<NonNull<u8>> {
    type Malloc = extern "C" fn(usize) -> Option<NonNull<u8>>;
    match Function::Malloc.replacement() {
        // SAFETY: this is its type.
        Some(malloc) => unsafe { transmute::<usize, Malloc>(malloc)(size) },
        None => A::allocate(size),
    }
}

/// `align` is a power of two.
pub fn aligned_alloc<A: Allocator>(align: usize, size: usize) -> Option<NonNull<u8>> {
    type AlignedAlloc = extern "C" fn(usize, usize) -> Option<NonNull<u8>>;
    match Function::AlignedAlloc.replacement() {
        // SAFETY: this is its type.
        Some(aligned_alloc) => unsafe {
            transmute::<usize, AlignedAlloc>(aligned_alloc)(align, size)
        },
        None => A::allocate_aligned(size, align),
    }
}

/// # Safety
/// As for `realloc`.
#[inline(always)]
pub unsafe fn realloc<A: Allocator>(block: *mut c_void, size: usize) -> *mut c_void {
    type Realloc = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;
    // SAFETY: this is its type, and the caller's contract is passed on.
    unsafe {
        match Function::Realloc.replacement() {
            Some(realloc) => transmute::<usize, Realloc>(realloc)(block, size),
            None => c::realloc::<A>(block, size),
        }
    }
}

/// # Safety
/// As for `free`.
#[inline(always)]
pub unsafe fn free<A: Allocator>(block: *mut u8, size: Option<usize>) {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn perhaps_elsewhere<A: Allocator>(block: *mut u8) {
        // SAFETY: this is its type, and the caller's contract is passed on.
        unsafe {
            match Function::Free.replacement() {
                Some(free) => transmute::<usize, unsafe extern "C" fn(*mut u8)>(free)(block),
                None => A::free(block),
            }
        }
    }
    // SAFETY: by the caller's contract.
    unsafe {
        match size {
            _ if !Function::Free.is_kerfs() => perhaps_elsewhere::<A>(block),
            Some(size) => A::free_sized(block, size),
            None => A::free(block),
        }
    }
}
