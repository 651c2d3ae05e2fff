//! Tells the checker which of C++'s operators a block comes from and goes to.

use std::ptr::NonNull;

use kerf::tool::{ALIGN, Allocator, Operators};
use kerf_records::check::{Origin, Release};

use super::inspector::{Inspector, out_of_line, tool};
use crate::check::Checker;
use crate::process::Tool;

impl Operators for Inspector {
    #[inline(always)]
    fn new_object(
        is_array: bool,
        size: usize,
        align: Option<usize>,
        _: kerf::tool::Site,
    ) -> Option<NonNull<u8>> {
        let origin = match (is_array, align.is_some()) {
            (false, false) => Origin::New,
            (true, false) => Origin::NewArray,
            (false, true) => Origin::AlignedNew,
            (true, true) => Origin::AlignedNewArray,
        };
        let align = align.unwrap_or(ALIGN);
        match tool() {
            Tool::Check => {
                super::start_if_overtaken();
                Checker::allocate_as(origin, size, align)
            }
            _ if align > ALIGN => Self::allocate_aligned(size, align),
            _ => Self::allocate(size),
        }
    }

    #[inline(always)]
    unsafe fn delete_object(is_array: bool, is_aligned: bool, block: *mut u8, size: Option<usize>) {
        if Tool::chosen() == Tool::Profile {
            // SAFETY: by the caller's contract.
            return unsafe { Self::free(block) };
        }
        let call = match (is_array, is_aligned) {
            (false, false) => Release::Delete,
            (true, false) => Release::DeleteArray,
            (false, true) => Release::AlignedDelete,
            (true, true) => Release::AlignedDeleteArray,
        };
        if Tool::chosen() == Tool::Check {
            return Checker::release(call, block.addr(), size);
        }
        // SAFETY: by the caller's contract.
        out_of_line(move || unsafe { Self::free(block) })
    }
}
