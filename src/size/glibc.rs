//! glibc's rules for chunk sizes, usable sizes and header flags.

use crate::sys::{clib, page_size, round_down, round_up};

pub const WORD: usize = size_of::<usize>();
/// Every block's alignment, and the grain of every chunk size.
pub const ALIGN: usize = 2 * WORD;
pub const MIN_CHUNK: usize = 2 * ALIGN;
/// No address space is this large, and sums of a few such sizes cannot overflow.
pub const MAX_REQUEST: usize = 1 << 56;

/// Header flag of a block in the heap.
pub const IN_HEAP: usize = 1;
/// Header flag of a mapped block.
pub const MAPPED: usize = 2;

/// The chunk size for a request of at most [`MAX_REQUEST`] bytes.
#[inline(always)]
pub const fn chunk_size(request: usize) -> usize {
    let size = round_up(request + WORD, ALIGN);
    if size < MIN_CHUNK { MIN_CHUNK } else { size }
}

/// The length of the mapping that glibc would make for a block `offset` bytes into it.
pub fn mapping_len(chunk: usize, offset: usize) -> usize {
    round_up(offset + chunk - WORD, page_size())
}

/// The header word of a mapped block `offset` bytes into its mapping.
pub fn mapped_header(chunk: usize, offset: usize) -> usize {
    let size = mapping_len(chunk, offset) - (offset - ALIGN);
    MAPPED
        | if mapped_blocks_keep_a_tail() {
            size - ALIGN
        } else {
            size
        }
}

pub fn header_size(header: usize) -> usize {
    round_down(header, ALIGN)
}

/// What a mapped block with this header word adds to the statistics.
pub fn mapped_size(header: usize) -> usize {
    header_size(header)
        + if mapped_blocks_keep_a_tail() {
            ALIGN
        } else {
            0
        }
}

/// What `malloc_usable_size` says of a block with this header word.
#[inline]
pub fn usable_size(header: usize) -> usize {
    let two_words = header & MAPPED != 0 && !mapped_blocks_keep_a_tail();
    header_size(header) - if two_words { ALIGN } else { WORD }
}

/// Whether `realloc` leaves a mapped block as it is. Before 2.37, asking for all that is usable
/// took another page.
pub fn mapped_block_stays(usable: usize, request: usize) -> bool {
    usable.wrapping_sub(request) < ALIGN && clib::glibc_version() >= 37
}

fn mapped_blocks_keep_a_tail() -> bool {
    clib::glibc_version() >= 43
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heap_sizes_are_glibcs() {
        let headers = [0, 24, 25, 57, 100, 1000, 100_000].map(|size| chunk_size(size) | IN_HEAP);
        assert_eq!(headers, [33, 33, 49, 81, 113, 1009, 100_017]);
        assert_eq!(
            headers.map(usable_size),
            [24, 24, 40, 72, 104, 1000, 100_008]
        );
    }

    #[test]
    fn a_mapped_block_is_usable_to_within_a_word_of_its_last_page() {
        for offset in [ALIGN, 64, page_size()] {
            let chunk = chunk_size(1 << 20);
            let spare =
                mapping_len(chunk, offset) - offset - usable_size(mapped_header(chunk, offset));
            assert_eq!(spare, if mapped_blocks_keep_a_tail() { WORD } else { 0 });
        }
    }
}
