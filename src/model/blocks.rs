//! The model: which blocks are in use, and what each holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::slice;

use super::program::kernel;
use crate::size::{ALIGN, Block, WORD};
use crate::sys::{self, page_size, round_down, round_up};

/// So many bytes at each end of a block are written and checked, which is all of most blocks.
const ENDS: usize = 160 << 10;

/// A block in use, and the byte that it is filled with.
#[derive(Clone, Copy, Debug)]
pub struct Filled {
    pub address: usize,
    pub usable: usize,
    pub byte: u8,
}

impl Filled {
    pub fn block(self) -> Block {
        // SAFETY: the address was a block's.
        unsafe { Block::at(self.address) }
    }

    fn get_bytes(self) -> Range<usize> {
        self.address..self.address + self.usable
    }

    fn get_interior_pages(self) -> Range<usize> {
        round_up(self.address, page_size())..round_down(self.get_bytes().end, page_size())
    }

    fn ends(self) -> [Range<usize>; 2] {
        let head = self.usable.min(ENDS);
        [0..head, head.max(self.usable - head)..self.usable]
    }

    /// Checks that the first `len` bytes of `block` are what this one was filled with.
    pub fn check_in(self, block: usize, len: usize) {
        for part in self.ends().map(|part| part.start..part.end.min(len)) {
            // SAFETY: the caller holds a block of at least `len` bytes, which no one is writing.
            let bytes: &[u8] =
                unsafe { slice::from_raw_parts(sys::at(block + part.start).as_ptr(), part.len()) };
            if let [first, rest @ ..] = bytes {
                let whole = self.byte == *first && *rest == bytes[..rest.len()];
                assert!(whole, "{block:#x} does not hold {part:?} of {self:x?}");
            }
        }
    }

    pub fn check(self) {
        self.check_in(self.address, self.usable);
    }
}

#[derive(Default)]
pub struct Blocks {
    by_address: BTreeMap<usize, Filled>,
    /// The addresses of the blocks whose interior pages are inaccessible.
    protected: BTreeSet<usize>,
    last_byte: u8,
}

impl Blocks {
    /// Checks that a new block, with its header, overlaps no other, and fills it.
    pub fn add(&mut self, block: Block, usable: usize) -> Filled {
        let address = block.address();
        assert!(address.is_multiple_of(ALIGN));
        if let Some((_, other)) = self.by_address.range(..address + usable + WORD).next_back() {
            let apart = other.address + other.usable + WORD <= address;
            assert!(apart, "{usable} bytes at {address:#x} overlap {other:x?}");
        }
        self.last_byte = self.last_byte % 255 + 1;
        let filled = Filled {
            address,
            usable,
            byte: self.last_byte,
        };
        for part in filled.ends() {
            // SAFETY: the caller holds the block, and these are usable bytes.
            unsafe { sys::at::<u8>(address + part.start).write_bytes(filled.byte, part.len()) };
        }
        self.by_address.insert(address, filled);
        kernel(|kernel| kernel.monitor.add_block(filled.get_bytes()));
        filled
    }

    /// Makes any access to the interior pages of `block` fault, until it is removed.
    pub fn protect(&mut self, block: Filled) {
        let pages = block.get_interior_pages();
        if !pages.is_empty() {
            kernel(|kernel| kernel.space.protect(pages, libc::PROT_NONE));
            self.protected.insert(block.address);
        }
    }

    pub fn remove(&mut self, block: Filled) {
        if self.protected.remove(&block.address) {
            let pages = block.get_interior_pages();
            kernel(|kernel| {
                kernel
                    .space
                    .protect(pages, libc::PROT_READ | libc::PROT_WRITE)
            });
        }
        kernel(|kernel| kernel.monitor.remove_block(block.get_bytes()));
        block.check();
        assert!(self.by_address.remove(&block.address).is_some());
    }

    /// In address order.
    pub fn iter(&self) -> impl Iterator<Item = Filled> {
        self.by_address.values().copied()
    }
}
