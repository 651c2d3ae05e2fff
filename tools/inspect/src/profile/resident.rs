//! Asking the kernel what is resident. The calls are raw, because these run inside `free`.

use super::live;
use crate::memory::private;
use crate::sys;
pub use crate::sys::residency::{bytes_in, read_flags};

/// Resident bytes of the process.
#[derive(Clone, Copy)]
pub struct Usage {
    /// Without the tools' own.
    pub anonymous: usize,
    pub files: usize,
}

pub fn usage() -> Option<Usage> {
    let sizes = sys::proc::sizes().ok()?;
    let [all, files] =
        [sizes.resident, sizes.shared].map(|pages| pages as usize * sys::page_size());
    let own: usize = private::handed_out()
        .chain([live::filter_range()])
        .map(bytes_in)
        .sum();
    Some(Usage {
        anonymous: all.saturating_sub(files + own),
        files,
    })
}
