//! Filling and comparing ranges that are mostly too short to be worth a call.
//!
//! Three pieces that may overlap cover any length from one piece to three, with no branch to
//! mispredict.

use std::ops::Range;

use kerf::tool::WORD;

use super::calls;

#[inline(always)]
fn pieces<const N: usize>(start: usize, end: usize) -> [*mut [u8; N]; 3] {
    [start, start + (end - start - N) / 2, end - N].map(|at| at as *mut [u8; N])
}

/// # Safety
/// The range is the caller's to write.
#[inline(always)]
pub unsafe fn fill(Range { start, end }: Range<usize>, byte: u8) {
    macro_rules! by_pieces_of {
        ($len:literal) => {
            for piece in pieces::<$len>(start, end) {
                piece.write([byte; $len]);
            }
        };
    }
    let len = end - start;
    // SAFETY: each arm writes only within the range.
    unsafe {
        if len >= 16 {
            match len {
                ..=48 => by_pieces_of!(16),
                49..=96 => by_pieces_of!(32),
                _ => calls::unchecked_fill(start, byte, len),
            }
        } else {
            match len {
                0 => {}
                1..=3 => by_pieces_of!(1),
                4..=12 => by_pieces_of!(4),
                _ => by_pieces_of!(8),
            }
        }
    }
}

/// The address of the first byte that is not `byte`.
///
/// # Safety
/// The range can be read.
#[inline(always)]
pub unsafe fn first_other(Range { start, end }: Range<usize>, byte: u8) -> Option<usize> {
    let pattern = u128::from_ne_bytes([byte; 16]);
    // SAFETY: every read is within the range.
    unsafe {
        let difference = |start, end| {
            let [a, b, c] = pieces::<16>(start, end).map(|piece| u128::from_ne_bytes(piece.read()));
            (a ^ pattern) | (b ^ pattern) | (c ^ pattern)
        };
        let is_uniform = match end - start {
            16..=48 => difference(start, end) == 0,
            8..16 => pieces::<8>(start, end).map(|piece| piece.read()) == [[byte; 8]; 3],
            49..=96 => difference(start, start + 48) | difference(end - 48, end) == 0,
            len @ 97.. => {
                difference(start, start + 16) == 0
                    && calls::unchecked_are_equal(start, start + 16, len - 16)
            }
            _ => false,
        };
        match is_uniform {
            true => None,
            false => (start..end).find(|&at| (at as *const u8).read() != byte),
        }
    }
}

/// # Safety
/// The range is of whole words, and is the caller's to write.
#[inline(always)]
pub unsafe fn fill_words(Range { start, end }: Range<usize>, word: usize) {
    // SAFETY: each arm writes only within the range.
    unsafe {
        match end - start {
            0 => {}
            8 => (start as *mut usize).write(word),
            9..=48 => word_pieces::<2>(start, end)
                .into_iter()
                .for_each(|piece| piece.write([word; 2])),
            49..=96 => word_pieces::<4>(start, end)
                .into_iter()
                .for_each(|piece| piece.write([word; 4])),
            len => std::slice::from_raw_parts_mut(start as *mut usize, len / WORD).fill(word),
        }
    }
}

#[inline(always)]
fn word_pieces<const N: usize>(start: usize, end: usize) -> [*mut [usize; N]; 3] {
    let last = end - N * WORD;
    [start, start + (last - start) / (2 * WORD) * WORD, last].map(|at| at as *mut [usize; N])
}

/// The address of the first byte that is not as [`fill_words`] left it.
///
/// # Safety
/// The range is of at least two whole words, and can be read.
#[inline(always)]
pub unsafe fn first_changed(Range { start, end }: Range<usize>, word: usize) -> Option<usize> {
    // SAFETY: every read is within the range.
    unsafe {
        let difference = |start, end| {
            let words = word_pieces::<2>(start, end).map(|piece| piece.read());
            (words.as_flattened().iter()).fold(0, |bits, found| bits | (found ^ word))
        };
        let is_uniform = match end - start {
            ..=48 => difference(start, end) == 0,
            49..=96 => difference(start, start + 48) | difference(end - 48, end) == 0,
            len => {
                difference(start, start + 16) == 0
                    && calls::unchecked_are_equal(start, start + 16, len - 16)
            }
        };
        match is_uniform {
            true => None,
            false => {
                (start..end).find(|&at| (at as *const u8).read() != word.to_ne_bytes()[at % WORD])
            }
        }
    }
}
