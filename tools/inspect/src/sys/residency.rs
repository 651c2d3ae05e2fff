//! Asking the kernel which pages are resident.

use std::ops::Range;

use super::{page_size, round_down, round_up, syscall};

pub fn bytes_in(range: Range<usize>) -> usize {
    let page = page_size();
    let (start, end) = (round_up(range.start, page), round_down(range.end, page));
    let mut flags = [0; 512];
    let pages = (start..end).step_by(flags.len() * page).map(|address| {
        let len = flags.len().min((end - address) / page);
        read_flags(address, &mut flags[..len]);
        flags[..len]
            .iter()
            .map(|&flag| usize::from(flag))
            .sum::<usize>()
    });
    pages.sum::<usize>() * page
}

/// Sets each flag to 1 if its page is resident and to 0 if not, starting from `address`.
pub fn read_flags(address: usize, flags: &mut [u8]) {
    let (len, place) = (
        flags.len() * page_size(),
        flags.as_mut_ptr().expose_provenance(),
    );
    // SAFETY: the kernel writes one byte for each page, and `flags` has as many.
    let outcome = unsafe { syscall(libc::SYS_mincore, [address, len, place, 0, 0, 0]) };
    let meaningful = u8::from(outcome.is_ok());
    flags.iter_mut().for_each(|flag| *flag &= meaningful);
}
