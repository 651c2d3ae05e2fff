//! Pools and counted blocks, over any [`Allocator`](crate::api::Allocator).
//!
//! Both keep all their state in blocks of that allocator, so they need no lock and no fork handler,
//! and a scan for pointers finds whatever they hold.

pub mod counted;
pub mod pool;

use std::fmt;

use crate::heap::HEAP;
use crate::size::ALIGN;
use crate::sys;
use pool::Host;

/// The exported call that was given a pointer, for the diagnosis if the pointer is bad.
#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    pub pointer: usize,
}

impl Call {
    #[cold]
    #[inline(never)]
    fn stop(self, fault: &str) -> ! {
        sys::fatal(format_args!("{self}: {fault}"))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}({:#x})", self.name, self.pointer)
    }
}

/// Whether a `T` at the start of a block at `address` can be read, however wild the address is.
#[inline]
fn is_readable<A: Host, T>(address: usize) -> bool {
    address.is_multiple_of(ALIGN)
        && (A::has_blocks_elsewhere() || HEAP.arenas.is_readable(address, size_of::<T>()))
}
