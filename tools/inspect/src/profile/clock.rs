//! Time from the kernel itself. A library that fakes it may allocate, or need a real thread.

use std::time::Duration;

use crate::sys;

pub fn monotonic() -> Duration {
    read(libc::CLOCK_MONOTONIC)
}

pub fn since_1970() -> Duration {
    read(libc::CLOCK_REALTIME)
}

fn read(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    let place = (&raw mut time).expose_provenance();
    // SAFETY: `time` is a place for the result.
    _ = unsafe { sys::syscall(libc::SYS_clock_gettime, [clock as usize, place, 0, 0, 0, 0]) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
