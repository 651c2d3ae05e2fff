//! Writing this process's logbook. See [`format`](super::format) for its layout.
//!
//! No descriptor stays open, and the mappings grow without one, so a process may close everything,
//! change its root or drop its privileges.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::{io, process, slice};

use kerf_records::profile::{EXTENSION, FRONT, Header, REQUEST, Site, VERSION, Window};

use super::clock;
use crate::memory::private;
use crate::sys;

const WIDEST_WINDOW: u64 = 1 << 30;

/// A growable shared mapping of part of the file.
struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    fn new(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        let len = sys::round_up(len, sys::page_size());
        let access = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let (shared, file) = (libc::MAP_SHARED as usize, file.as_raw_fd() as usize);
        // Laid out as in the file, each can grow where it is.
        let hint = private::out_of_the_way() / 8 * 7 + offset as usize;
        // SAFETY: without `MAP_FIXED` no existing mapping is replaced.
        let address = unsafe {
            sys::syscall(
                libc::SYS_mmap,
                [hint, len, access, shared, file, offset as usize],
            )
        };
        let address = address.map_err(io::Error::from_raw_os_error)?;
        // Reading ahead in a sparse file would only fill memory with zeros.
        // SAFETY: the advice changes no contents.
        _ = unsafe { sys::advise(address, len, libc::MADV_RANDOM) };
        Ok(Self { address, len })
    }

    /// Claims disk space for a range now: a store that found none would raise SIGBUS.
    fn claim(&self, from: usize, to: usize) -> Option<()> {
        // SAFETY: the advice changes no contents.
        let claimed =
            unsafe { sys::advise(self.address + from, to - from, libc::MADV_POPULATE_WRITE) };
        // Linux before 5.14 does not know the advice.
        matches!(claimed, Ok(_) | Err(libc::EINVAL)).then_some(())
    }

    fn grow(&mut self, len: usize) -> Option<()> {
        if len > self.len {
            // SAFETY: the mapping is this value's own, and `&mut self` rules out references into it.
            self.address = unsafe { sys::remap(self.address, self.len, len) }?;
            self.len = len;
        }
        Some(())
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this value's own, and no other process writes to a window.
        unsafe { slice::from_raw_parts_mut(sys::at(self.address).as_ptr(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { sys::unmap(self.address, self.len) };
    }
}

/// What holds for a program in every process that it forks.
#[derive(Clone, Copy)]
pub struct Origin {
    pub pid: u32,
    /// Milliseconds since 1970.
    pub loaded: u64,
    pub flags: u64,
}

pub struct Logbook {
    front: Mapping,
    windows: Vec<Mapping>,
    /// How much of each window has disk space behind it.
    claimed: [usize; Window::ALL.len()],
}

impl Logbook {
    pub fn create(folder: &Path, origin: Origin) -> io::Result<Self> {
        // The time keeps apart the programs that one process runs.
        let now = clock::since_1970();
        let name = format!("{}-{}.{EXTENSION}", now.as_nanos(), process::id());
        let mut options = File::options();
        let options = options.read(true).write(true).create_new(true).mode(0o600);
        let window = widest_window().ok_or(io::ErrorKind::FileTooLarge)?;
        let file = options.open(folder.join(name))?;
        file.set_len(FRONT + Window::ALL.len() as u64 * window)?;
        let windows = Window::ALL.map(|each| Mapping::new(&file, each.offset(window), 1));
        let mut logbook = Self {
            front: Mapping::new(&file, 0, REQUEST + size_of::<u64>())?,
            windows: windows.into_iter().collect::<io::Result<_>>()?,
            claimed: Default::default(),
        };
        (logbook.front.claim(0, logbook.front.len)).ok_or(io::ErrorKind::StorageFull)?;
        let header = logbook.header();
        (header.pid, header.window) = (process::id().into(), window);
        header.started = now.as_millis() as u64;
        (header.loaded_by, header.loaded) = (origin.pid.into(), origin.loaded);
        header.flags = origin.flags;
        fence(Release);
        header.version = VERSION;
        Ok(logbook)
    }

    pub fn header(&mut self) -> &mut Header {
        self.counters().0
    }

    pub fn counters(&mut self) -> (&mut Header, &mut [Site]) {
        // SAFETY: the front starts with a header, which no other process writes.
        let header: &mut Header = unsafe { sys::at(self.front.address).as_mut() };
        let filled = header.filled[Window::Sites as usize] as usize;
        let sites = &mut self.windows[Window::Sites as usize].bytes()[..filled];
        (header, bytemuck::cast_slice_mut(sites))
    }

    /// The latest request that the command has made.
    pub fn request(&self) -> u64 {
        // SAFETY: the word is in the front, aligned, and beyond the header.
        unsafe { sys::at::<AtomicU64>(self.front.address + REQUEST).as_ref() }.load(Relaxed)
    }

    /// Adds to a window, unless there is no room.
    pub fn append(&mut self, window: Window, bytes: &[u8]) -> Option<()> {
        let start = self.header().filled[window as usize] as usize;
        self.write(window, start, bytes)
    }

    pub fn replace(&mut self, window: Window, bytes: &[u8]) -> Option<()> {
        self.header().rewrites += 1;
        fence(Release);
        let written = self.write(window, 0, bytes);
        fence(Release);
        self.header().rewrites += 1;
        written
    }

    fn write(&mut self, window: Window, start: usize, bytes: &[u8]) -> Option<()> {
        let (end, limit) = (start + bytes.len(), self.header().window as usize);
        let mapping = &mut self.windows[window as usize];
        let claimed = &mut self.claimed[window as usize];
        if end > *claimed {
            let len = sys::round_up(end.max(*claimed + *claimed / 2), sys::page_size()).min(limit);
            (end <= len).then_some(())?;
            mapping.grow(len)?;
            mapping.claim(*claimed, len)?;
            *claimed = len;
        }
        mapping.bytes()[start..end].copy_from_slice(bytes);
        fence(Release);
        self.header().filled[window as usize] = end as u64;
        Some(())
    }

    /// How much of the process's resident memory this is.
    pub fn resident(&self) -> usize {
        self.front.len + self.claimed.iter().sum::<usize>()
    }
}

/// A file longer than RLIMIT_FSIZE allows would kill the program.
fn widest_window() -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    let share = limit.rlim_cur.checked_sub(FRONT)? / Window::ALL.len() as u64;
    Some(share.min(WIDEST_WINDOW) / FRONT * FRONT).filter(|window| *window > 0)
}
