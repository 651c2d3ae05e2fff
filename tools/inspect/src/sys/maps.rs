//! What the kernel says about this process's address space.

use std::cell::Cell;
use std::io;
use std::ops::Range;

pub use procfs_core::process::MMapPath as Backing;
use procfs_core::process::{MMPermissions, MemoryMap, MemoryMaps};

use super::{proc, syscall};

pub struct Mapping {
    pub range: Range<usize>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub backing: Backing,
}

impl From<MemoryMap> for Mapping {
    fn from(map: MemoryMap) -> Self {
        Self {
            range: map.address.0 as usize..map.address.1 as usize,
            readable: map.perms.contains(MMPermissions::READ),
            writable: map.perms.contains(MMPermissions::WRITE),
            executable: map.perms.contains(MMPermissions::EXECUTE),
            shared: map.perms.contains(MMPermissions::SHARED),
            backing: map.pathname,
        }
    }
}

impl Mapping {
    /// The file that it shows.
    pub fn path(&self) -> Option<&str> {
        match &self.backing {
            Backing::Path(path) => path.to_str(),
            _ => None,
        }
    }
}

/// Every mapping, in address order.
pub fn read() -> io::Result<Vec<Mapping>> {
    // The process's own entry is empty once its first thread has exited.
    let mut all: io::Result<MemoryMaps> = Err(io::ErrorKind::Other.into());
    // The parser seeds a hash table, by a call that is a cancellation point.
    super::clib::without_cancellation(|| all = proc::parsed("/proc/thread-self/maps"));
    Ok(all?.into_iter().map(Mapping::from).collect())
}

pub fn containing(mappings: &[Mapping], address: usize) -> Option<&Mapping> {
    let before = mappings.partition_point(|mapping| mapping.range.end <= address);
    (mappings.get(before)).filter(|mapping| mapping.range.contains(&address))
}

/// Whether the word at `address` can be read without a fault.
pub fn is_readable(address: usize) -> bool {
    const NO_SUCH_OPERATION: usize = usize::MAX;
    // The kernel copies the mask in before it looks at the operation.
    let arguments = [NO_SUCH_OPERATION, address, 0, 8, 0, 0];
    // SAFETY: the call always fails, and changes nothing.
    address != 0 && unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) } != Err(libc::EFAULT)
}

/// The bytes at `address`, which are at most a word, if they can be read.
pub fn read_at<const N: usize>(address: usize) -> Option<[u8; N]> {
    let words = [address, address.wrapping_add(N - 1)].map(|byte| super::round_down(byte, 8));
    // SAFETY: the kernel has just read both ends.
    (words.into_iter().all(is_readable))
        .then(|| unsafe { (address as *const [u8; N]).read_volatile() })
}

/// Where this library is loaded.
#[inline]
pub fn own_code() -> Range<usize> {
    unsafe extern "C" {
        static __ehdr_start: u8;
        static _etext: u8;
    }
    &raw const __ehdr_start as usize..&raw const _etext as usize
}

/// The same as [`is_readable`], but the kernel is not asked again about a recent page.
pub fn was_readable(address: usize) -> bool {
    const REMEMBERED: usize = 32;
    thread_local! {
        static PAGES: [Cell<usize>; REMEMBERED] = const { [const { Cell::new(usize::MAX) }; REMEMBERED] };
    }
    let page = address >> super::page_size().trailing_zeros();
    PAGES.with(|pages| {
        let known = &pages[page % REMEMBERED];
        if known.get() != page && is_readable(address) {
            known.set(page);
        }
        known.get() == page
    })
}
