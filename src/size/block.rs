//! The header word and the canary.
//!
//! ```text
//!          block            block + chunk_size - 8      block + block_size - 8
//!   | header | usable bytes ......... | canary | unused ... | next block's header
//! ```
//!
//! The canary repeats the header word, and exists only where the block size exceeds the chunk size.
//! A free or cached block's header is zero. The thread that owns a block writes its header; a heap
//! walk may read it at any time, which is why it is atomic.

use std::hint::select_unpredictable;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{IN_HEAP, MIN_CHUNK, WORD};

/// The address of a block's first usable byte. The 16 bytes before it are the heap's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Block(NonNull<u8>);

// SAFETY: a block is only an address; what may be done with it is up to the unsafe methods.
unsafe impl Send for Block {}

impl Block {
    /// # Safety
    /// `address` is 16-byte aligned, and the 16 bytes before it are in a mapping of the heap.
    #[inline(always)]
    pub unsafe fn at(address: usize) -> Self {
        // SAFETY: by the caller's contract.
        Self(unsafe { crate::sys::at(address) })
    }

    #[inline(always)]
    pub fn pointer(self) -> NonNull<u8> {
        self.0
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        self.0.addr().get()
    }

    #[inline(always)]
    fn get_word_before<'a>(self, word_count: usize) -> &'a AtomicUsize {
        // SAFETY: by `at`'s contract the two words before a block are mapped and aligned.
        unsafe { self.0.cast().sub(word_count).as_ref() }
    }

    #[inline(always)]
    pub fn header(self) -> usize {
        self.get_word_before(1).load(Relaxed)
    }

    /// Writes the header alone, which suffices if the block has no space for a canary.
    #[inline(always)]
    pub fn set_header(self, header: usize) {
        self.get_word_before(1).store(header, Relaxed);
    }

    #[inline(always)]
    pub fn mark_free(self) {
        self.set_header(0);
    }

    /// Marks a mapped block as in use. glibc keeps the padding of an aligned one before its header.
    pub fn write_mapped_header(self, header: usize, padding: usize) {
        self.get_word_before(2).store(padding, Relaxed);
        self.set_header(header);
    }

    /// Marks a heap block as in use.
    ///
    /// # Safety
    /// The caller owns the block, which has `block_size` bytes, and `chunk_size` is at most that.
    #[inline(always)]
    pub unsafe fn write_header(self, chunk_size: usize, block_size: usize) {
        // With no space for a canary the header is written twice, which saves a branch.
        let canary_offset = select_unpredictable(chunk_size == block_size, 0, chunk_size);
        let header = chunk_size + IN_HEAP;
        // SAFETY: the canary is an aligned word within the block size.
        unsafe { self.0.sub(WORD).add(canary_offset).cast().write(header) };
        self.set_header(header);
    }

    /// The chunk size in the header, if it fits in `block_size`.
    #[inline(always)]
    pub fn get_reported_size(self, block_size: usize) -> Option<usize> {
        let chunk_size = self.header().wrapping_sub(IN_HEAP);
        (chunk_size.wrapping_sub(MIN_CHUNK) <= block_size - MIN_CHUNK).then_some(chunk_size)
    }

    /// The chunk size of a heap block, if it is in use with its header and canary intact.
    ///
    /// # Safety
    /// The block has `block_size` bytes.
    #[inline(always)]
    pub unsafe fn get_checked_size(self, block_size: usize) -> Option<usize> {
        let chunk_size = self.get_reported_size(block_size)?;
        let canary_offset = select_unpredictable(chunk_size == block_size, 0, chunk_size);
        // SAFETY: the word is within the block size, though a corrupt header may misalign it.
        let canary = unsafe {
            let canary = self.0.sub(WORD).add(canary_offset);
            canary.cast::<usize>().read_unaligned()
        };
        (canary == chunk_size + IN_HEAP).then_some(chunk_size)
    }

    /// # Safety
    /// The caller owns the block, which has at least `len` usable bytes.
    #[inline(always)]
    pub unsafe fn fill(self, byte: u8, len: usize) {
        // SAFETY: by the caller's contract.
        unsafe { self.0.write_bytes(byte, len) }
    }
}
