//! One boundary-tag chunk.
//!
//! ```text
//!                          block
//!   in use | tag | header | usable bytes ......................... | canary | ... |
//!   free   | tag | size   | next | previous | dirty state | ............ | footer |
//!          |<-------------------------- block size ------------------------------>|
//! ```
//!
//! The tag is the block size and some flags, and the footer repeats the block size. A segment's last
//! chunk has no footer, so nothing touches a page ahead of allocation. These words lie where a
//! program can overwrite them, so each is encoded with its own address: changed or copied bytes
//! almost never decode to a possible value.
//!
//! Everything is written under the owning arena's lock. A chunk's owner reads its tag without it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::collections::Linked;
use crate::pages::report_corruption;
use crate::size::{ALIGN, Block, MIN_CHUNK, WORD};
use crate::sys::{self, GOLDEN_RATIO};

/// The tag and the header word.
pub const OVERHEAD: usize = 2 * WORD;
pub const MIN_BLOCK_SIZE: usize = MIN_CHUNK + OVERHEAD;
/// Leaves 20 bits of a tag to detect corruption with.
pub const MAX_BLOCK_SIZE: usize = 1 << 40;

const DECODE_MULTIPLIER: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(GOLDEN_RATIO.wrapping_mul(DECODE_MULTIPLIER) == 1);

/// # Safety
/// `address` is an aligned word that the heap owns.
#[inline(always)]
pub(super) unsafe fn get_word<'a>(address: usize) -> &'a AtomicUsize {
    // SAFETY: by the caller's contract.
    unsafe { sys::at(address).as_ref() }
}

#[inline(always)]
fn write_encoded(word: &AtomicUsize, value: usize) {
    let encoded = value.wrapping_mul(GOLDEN_RATIO as usize) ^ word.as_ptr().addr();
    word.store(encoded, Relaxed);
}

#[inline(always)]
fn read_encoded(word: &AtomicUsize) -> usize {
    (word.load(Relaxed) ^ word.as_ptr().addr()).wrapping_mul(DECODE_MULTIPLIER as usize)
}

/// Stores the address of a free block, or zero, in another.
///
/// # Safety
/// `address` is an aligned word that the heap owns.
#[inline(always)]
pub unsafe fn write_link(address: usize, target: usize) {
    // SAFETY: by the caller's contract.
    write_encoded(unsafe { get_word(address) }, target);
}

/// # Safety
/// As for [`write_link`], which has written the word.
#[inline(always)]
pub unsafe fn read_link(address: usize) -> usize {
    const ADDRESS_MASK: usize = (1 << 48) - ALIGN;
    // SAFETY: by the caller's contract.
    let target = read_encoded(unsafe { get_word(address) });
    if target & !ADDRESS_MASK != 0 {
        report_corruption("corrupt bin link", address & ADDRESS_MASK);
    }
    target
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tag(usize);

impl Tag {
    pub const FREE: usize = 1;
    pub const PREVIOUS_FREE: usize = 2;
    /// Of its segment.
    pub const FIRST: usize = 4;
    pub const LAST: usize = 8;
    /// Its density is to be sampled when it is freed.
    pub const SAMPLED: usize = 16;
    /// It is free, but a thread is purging it with the arena unlocked.
    pub const PURGING: usize = 32;
    const SIZE_SHIFT: u32 = 4;

    #[inline(always)]
    pub fn new(block_size: usize, flags: usize) -> Self {
        Self(block_size << Self::SIZE_SHIFT | flags)
    }

    #[inline(always)]
    pub fn block_size(self) -> usize {
        self.0 >> Self::SIZE_SHIFT & !(ALIGN - 1)
    }

    #[inline(always)]
    pub fn get_flags(self, mask: usize) -> usize {
        self.0 & mask
    }

    #[inline(always)]
    pub fn has(self, mask: usize) -> bool {
        self.0 & mask != 0
    }

    #[inline(always)]
    pub fn with(self, mask: usize, is_set: bool) -> Self {
        Self(self.0 & !mask | if is_set { mask } else { 0 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Chunk(Block);

impl Chunk {
    /// # Safety
    /// `start` is 16-byte aligned and in a segment.
    #[inline(always)]
    pub unsafe fn starting_at(start: usize) -> Self {
        // SAFETY: by the caller's contract.
        Self(unsafe { Block::at(start + OVERHEAD) })
    }

    /// # Safety
    /// The 16 bytes before the block are in a segment.
    #[inline(always)]
    pub unsafe fn from_block(block: Block) -> Self {
        Self(block)
    }

    #[inline(always)]
    pub fn block(self) -> Block {
        self.0
    }

    #[inline(always)]
    pub fn start(self) -> usize {
        self.0.address() - OVERHEAD
    }

    /// `None` if this is not a chunk, or its tag has been overwritten.
    #[inline(always)]
    pub fn try_tag(self) -> Option<Tag> {
        // SAFETY: by the constructors' contracts.
        let tag = Tag(read_encoded(unsafe { get_word(self.start()) }));
        (tag.0.wrapping_sub(Tag::new(MIN_BLOCK_SIZE, 0).0) < Tag::new(MAX_BLOCK_SIZE, 0).0)
            .then_some(tag)
    }

    #[inline(always)]
    pub fn tag(self) -> Tag {
        (self.try_tag())
            .unwrap_or_else(|| report_corruption("corrupt boundary tag", self.0.address()))
    }

    #[inline(always)]
    pub(super) fn set_tag(self, tag: Tag) {
        // SAFETY: by the constructors' contracts.
        write_encoded(unsafe { get_word(self.start()) }, tag.0);
    }

    /// `tag` is this chunk's own.
    #[inline(always)]
    pub fn get_successor(self, tag: Tag) -> Option<Self> {
        // SAFETY: a tag describes only its segment.
        (!tag.has(Tag::LAST)).then(|| unsafe { Self::starting_at(self.start() + tag.block_size()) })
    }

    /// `tag` is this chunk's own. Its arena is locked.
    #[inline(always)]
    pub fn get_free_predecessor(self, tag: Tag) -> Option<Self> {
        if !tag.has(Tag::PREVIOUS_FREE) {
            return None;
        }
        // SAFETY: the flag says that a free chunk's footer is there.
        let block_size = read_encoded(unsafe { get_word(self.start() - WORD) });
        if block_size & !(2 * MAX_BLOCK_SIZE - ALIGN) != 0 {
            report_corruption("corrupt boundary tag", self.0.address());
        }
        // SAFETY: a footer describes only its segment.
        Some(unsafe { Self::starting_at(self.start() - block_size) })
    }

    #[inline(always)]
    pub(super) fn write_footer(self, block_size: usize) {
        // SAFETY: the chunk is free, and this is its last word.
        write_encoded(
            unsafe { get_word(self.start() + block_size - WORD) },
            block_size,
        );
    }

    /// Keeps the size in the header for a diagnosis, since merging loses it.
    #[inline(always)]
    pub(super) fn record_freed_size(self, block_size: usize) {
        self.0.set_header(!block_size);
    }

    /// The largest usable size that a freed chunk had, if its header still records that.
    pub fn get_freed_size(self) -> Option<usize> {
        let block_size = !self.0.header();
        (MIN_BLOCK_SIZE..MAX_BLOCK_SIZE)
            .contains(&block_size)
            .then(|| block_size - OVERHEAD - WORD)
    }

    #[inline(always)]
    fn get_link(self, index: usize) -> Option<Self> {
        // SAFETY: only free chunks are asked, and an intact link is zero or a free chunk.
        unsafe {
            let address = read_link(self.0.address() + index * WORD);
            (address != 0).then(|| Self(Block::at(address)))
        }
    }

    #[inline(always)]
    fn set_link(self, index: usize, target: Option<Self>) {
        let target = target.map_or(0, |chunk| chunk.0.address());
        // SAFETY: the chunk is free, and every chunk has space for two links.
        unsafe { write_link(self.0.address() + index * WORD, target) };
    }
}

impl Linked for Chunk {
    #[inline(always)]
    fn next(self) -> Option<Self> {
        self.get_link(0)
    }

    #[inline(always)]
    fn previous(self) -> Option<Self> {
        self.get_link(1)
    }

    #[inline(always)]
    fn set_next(self, next: Option<Self>) {
        self.set_link(0, next);
    }

    #[inline(always)]
    fn set_previous(self, previous: Option<Self>) {
        self.set_link(1, previous);
    }
}
