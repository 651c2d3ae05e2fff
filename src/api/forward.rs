//! Forwarding a program's own copy of kerf to a tool.
//!
//! `kerf check` and `kerf profile` preload a library, which cannot replace an allocator that is
//! compiled into the program. So that allocator imports the library's [`AllocatorTable`] weakly. The
//! loader fills in the import before any code runs, so no block is ever made by one and freed by the
//! other. Under a tool the thread cache stays empty, and so an allocation tests the import only on a miss.

use std::ptr::NonNull;

use super::{Allocator, Kerf, Site};

type Allocation = Option<NonNull<u8>>;

/// An [`Allocator`] across the C ABI. A change to it needs a new name for the symbol.
#[repr(C)]
pub struct AllocatorTable {
    allocate: extern "C" fn(usize) -> Allocation,
    allocate_zeroed: extern "C" fn(usize) -> Allocation,
    allocate_aligned: extern "C" fn(usize, usize) -> Allocation,
    reallocate: unsafe extern "C" fn(NonNull<u8>, usize) -> Allocation,
    free: unsafe extern "C" fn(*mut u8),
    usable_size: unsafe extern "C" fn(NonNull<u8>) -> usize,
}

impl AllocatorTable {
    /// What a tool's library exports as `kerf_tool_allocator_v1`.
    pub const fn new<A: Allocator>() -> Self {
        extern "C" fn allocate<A: Allocator>(size: usize) -> Allocation {
            A::allocate(size)
        }
        extern "C" fn allocate_zeroed<A: Allocator>(size: usize) -> Allocation {
            A::allocate_zeroed(size)
        }
        extern "C" fn allocate_aligned<A: Allocator>(size: usize, align: usize) -> Allocation {
            A::allocate_aligned(size, align)
        }
        unsafe extern "C" fn reallocate<A: Allocator>(
            block: NonNull<u8>,
            size: usize,
        ) -> Allocation {
            // SAFETY: the caller's contract is passed on.
            unsafe { A::reallocate(block, size) }
        }
        unsafe extern "C" fn free<A: Allocator>(block: *mut u8) {
            // SAFETY: the caller's contract is passed on.
            unsafe { A::free(block) }
        }
        unsafe extern "C" fn usable_size<A: Allocator>(block: NonNull<u8>) -> usize {
            // SAFETY: the caller's contract is passed on.
            unsafe { A::usable_size(block) }
        }
        Self {
            allocate: allocate::<A>,
            allocate_zeroed: allocate_zeroed::<A>,
            allocate_aligned: allocate_aligned::<A>,
            reallocate: reallocate::<A>,
            free: free::<A>,
            usable_size: usable_size::<A>,
        }
    }
}

/// `libkerf.so` and `libkerf.a` have both features, and no code for forwarding.
const CAN_FORWARD: bool = !cfg!(all(feature = "malloc", feature = "initial-exec"));

#[inline(always)]
fn get_tool() -> Option<&'static AllocatorTable> {
    if !CAN_FORWARD {
        return None;
    }
    let table = crate::sys::elf::optional_import!(kerf_tool_allocator_v1);
    // SAFETY: the symbol is absent, or such a table in a library that is never unloaded.
    unsafe { table.cast::<AllocatorTable>().as_ref() }
}

/// The preloaded tool if there is one, and otherwise [`Kerf`].
pub struct KerfOrTool;

impl Allocator for KerfOrTool {
    unsafe fn reallocate_aligned(block: NonNull<u8>, size: usize, align: usize) -> Allocation {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match get_tool() {
                Some(_) => super::move_to_aligned::<Self>(block, size, align),
                None => Kerf::reallocate_aligned(block, size, align),
            }
        }
    }

    fn allocate_aligned_zeroed(size: usize, align: usize) -> Allocation {
        match get_tool() {
            // SAFETY: the block is new, and has this size.
            Some(tool) => (tool.allocate_aligned)(size, align)
                .inspect(|block| unsafe { block.write_bytes(0, size) }),
            None => Kerf::allocate_aligned_zeroed(size, align),
        }
    }

    #[inline(always)]
    fn allocate(size: usize) -> Allocation {
        Self::allocate_for(size, Site::ANY)
    }

    #[inline(always)]
    fn allocate_for(size: usize, site: Site) -> Allocation {
        #[cold]
        #[inline(never)]
        fn allocate_on_miss(size: usize, site: Site) -> Allocation {
            match get_tool() {
                Some(tool) => (tool.allocate)(size),
                None => Kerf::allocate_for(size, site),
            }
        }
        if !CAN_FORWARD {
            return Kerf::allocate_for(size, site);
        }
        match Kerf::allocate_at_once(size, crate::size::ALIGN, site) {
            None => allocate_on_miss(size, site),
            cached => cached,
        }
    }

    #[inline(always)]
    fn allocate_zeroed(size: usize) -> Allocation {
        match get_tool() {
            Some(tool) => (tool.allocate_zeroed)(size),
            None => Kerf::allocate_zeroed(size),
        }
    }

    #[inline(always)]
    fn allocate_aligned(size: usize, align: usize) -> Allocation {
        match get_tool() {
            Some(tool) => (tool.allocate_aligned)(size, align),
            None => Kerf::allocate_aligned(size, align),
        }
    }

    #[inline(always)]
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Allocation {
        match get_tool() {
            // SAFETY: the tool never changes, so it made the block.
            Some(tool) => unsafe { (tool.reallocate)(block, size) },
            // SAFETY: the caller's contract is passed on.
            None => unsafe { Kerf::reallocate(block, size) },
        }
    }

    #[inline(always)]
    unsafe fn free(block: *mut u8) {
        match get_tool() {
            // SAFETY: the tool never changes, so it made the block.
            Some(tool) => unsafe { (tool.free)(block) },
            // SAFETY: the caller's contract is passed on.
            None => unsafe { Kerf::free(block) },
        }
    }

    #[inline(always)]
    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        match get_tool() {
            // SAFETY: the tool never changes, so it made the block.
            Some(tool) => unsafe { (tool.usable_size)(block) },
            // SAFETY: the caller's contract is passed on.
            None => unsafe { Kerf::usable_size(block) },
        }
    }

    unsafe fn relocate(block: NonNull<u8>) -> NonNull<u8> {
        match get_tool() {
            Some(_) => block,
            // SAFETY: the caller's contract is passed on.
            None => unsafe { Kerf::relocate(block) },
        }
    }
}

pub fn has_tool() -> bool {
    get_tool().is_some()
}
