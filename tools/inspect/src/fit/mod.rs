//! Placement policies: the heap as one textbook boundary-tag heap, searched as `KERF_FIT` says.
//!
//! A [`PlainHeap`] does the splitting and merging. Only the choice of a free chunk is made here.

mod meter;
mod placement;
mod search;
mod tree;

use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf::Kerf;
use kerf::tool::{ALIGN, Allocator, PlainHeap};
use kerf_records::fit::{POLICY_VARIABLE, Policy};
pub use meter::{Meter, finish, lock};
use placement::Searcher;

use crate::sys::{self, Environment};

// SAFETY: it is used only once `IS_ON`, and the process's every call is then passed to it.
static HEAP: PlainHeap<Searcher> = unsafe { kerf::tool::plain_heap(Searcher::new(Policy::First)) };
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Applies the policy that the environment names, if any. It must precede the first allocation.
pub fn prepare(environment: Environment) {
    let name = environment.get(POLICY_VARIABLE.as_bytes());
    let Some(name) = name.filter(|name| !name.is_empty()) else {
        return;
    };
    let policy = Policy::named(name).unwrap_or_else(|| {
        let name = name.escape_ascii();
        sys::fatal(format_args!("{POLICY_VARIABLE}={name} names no policy"))
    });
    *HEAP.index().0.lock() = Searcher::new(policy).0.into_inner();
    IS_ON.store(true, Relaxed);
}

/// Whether [`Placed`] must take the place of [`Kerf`], under any tool.
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// The process's heap under the policy.
pub struct Placed;

impl Allocator for Placed {
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        HEAP.allocate(size, ALIGN, false)
    }

    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        HEAP.allocate(size, ALIGN, true)
    }

    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        HEAP.allocate(size, align, false)
    }

    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        // SAFETY: by the caller's contract.
        unsafe { HEAP.reallocate(block, size) }
    }

    unsafe fn free(block: *mut u8) {
        if let Some(block) = NonNull::new(block) {
            // SAFETY: by the caller's contract.
            unsafe { HEAP.free(block) }
        }
    }

    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        // SAFETY: by the caller's contract.
        unsafe { Kerf::usable_size(block) }
    }

    unsafe fn relocate(block: NonNull<u8>) -> NonNull<u8> {
        // SAFETY: by the caller's contract.
        unsafe { HEAP.relocate(block) }
    }
}
