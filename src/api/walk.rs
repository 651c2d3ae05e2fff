//! A heap walk whose visitor may do anything, allocation included.
//!
//! The heap is frozen only while a batch of entries is copied out, to a mapping that is not its own.

use std::mem::MaybeUninit;
use std::ops::ControlFlow;

use crate::arena::Entry;
use crate::heap::HEAP;
use crate::sys::{self, errno};

const BATCH: usize = 1 << 16;

/// `None`, with `errno` set, if there is no memory for a batch.
pub fn walk<B>(visit: impl FnMut(&Entry) -> ControlFlow<B>) -> Option<ControlFlow<B>> {
    let len = size_of::<[Entry; BATCH]>();
    let address = sys::map(len).or_else(|| errno::fail(libc::ENOMEM))?;
    // SAFETY: the mapping is this call's alone, and is not used after it is unmapped.
    unsafe {
        let outcome = walk_in_batches(sys::at(address).as_mut(), visit);
        sys::unmap(address, len);
        Some(outcome)
    }
}

fn walk_in_batches<B>(
    batch: &mut [MaybeUninit<Entry>; BATCH],
    mut visit: impl FnMut(&Entry) -> ControlFlow<B>,
) -> ControlFlow<B> {
    let mut next_address = 0;
    loop {
        let (mut count, frozen) = (0, HEAP.freeze());
        let start = next_address;
        for area in (frozen.list_areas()).skip_while(|area| area.address + area.len <= start) {
            area.walk(|entry| {
                if let Some(slot) = batch.get_mut(count).filter(|_| entry.address >= start) {
                    (count, next_address) = (count + 1, slot.write(entry).address + 1);
                }
            });
            if count == BATCH {
                break;
            }
        }
        drop(frozen);
        for entry in batch.iter().take(count) {
            // SAFETY: `count` entries were written just now.
            visit(unsafe { entry.assume_init_ref() })?;
        }
        if count < BATCH {
            return ControlFlow::Continue(());
        }
    }
}
