//! Which call site made each block, and which sites are known to hide their pointers.
//!
//! A site is a whole stack, so that wrappers around `malloc` do not make one site of many.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

use kerf::tool::MIN_CHUNK;

use crate::memory::shadow::Shadow;
use crate::stack::{self, StackId};

/// Enough to see through an unoptimised C++ container.
const DEPTH: usize = 12;
/// Set beside the site of a block that nothing seemed to point at, and that was spared.
const SPARED: u32 = 1 << 31;

/// An entry is written by its block's holder, or while the world is stopped.
static MAKERS: Shadow<AtomicU32, { MIN_CHUNK.ilog2() }> = Shadow::new();
static HIDERS: Shadow<AtomicU8, 0> = Shadow::new();

pub fn configure() {
    stack::set_depth(DEPTH);
}

/// Without memory for an entry, a block belongs to site 0.
#[inline(always)]
pub fn note_made(block: NonNull<u8>, site: StackId) {
    if let Some(entry) = MAKERS.get_or_map(block.addr().get()) {
        entry.store(site.index(), Relaxed);
    }
}

#[inline(always)]
pub fn of(block: usize) -> usize {
    MAKERS
        .get(block)
        .map_or(0, |entry| entry.load(Relaxed) & !SPARED) as usize
}

pub fn note_spared(block: usize) {
    if let Some(entry) = MAKERS.get(block) {
        entry.store(entry.load(Relaxed) | SPARED, Relaxed);
    }
}

/// A program that frees or resizes a spared block had a pointer to it all along.
#[inline(always)]
pub fn note_released(block: usize) {
    if MAKERS
        .get(block)
        .is_some_and(|entry| entry.load(Relaxed) & SPARED != 0)
        && let Some(hider) = HIDERS.get_or_map(of(block))
    {
        hider.store(1, Relaxed);
    }
}

pub fn hides_pointers(site: usize) -> bool {
    HIDERS
        .get(site)
        .is_some_and(|hider| hider.load(Relaxed) != 0)
}
