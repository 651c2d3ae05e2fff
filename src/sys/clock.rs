//! A monotonic clock that is cheap to read and a few milliseconds coarse.
//!
//! It is the kernel's own function and not the C library's. Libraries that interpose that may
//! allocate in it or stop time, and before 2.31 glibc's crashes until glibc's constructor has run.

use super::vdso::VdsoFunction;

type ClockGettime = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec);

static CLOCK_GETTIME: VdsoFunction = VdsoFunction::new();
const SYMBOL: &str = if cfg!(target_arch = "aarch64") {
    "__kernel_clock_gettime"
} else {
    "__vdso_clock_gettime"
};

unsafe extern "C" fn get_time_by_system_call(clock: libc::clockid_t, time: *mut libc::timespec) {
    let arguments = [clock as usize, time.expose_provenance(), 0, 0, 0, 0];
    // SAFETY: `time` is valid for the result.
    _ = unsafe { super::syscall(libc::SYS_clock_gettime, arguments) };
}

pub fn now_ms() -> u64 {
    #[cfg(any(test, fuzzing))]
    if let Some(now) = super::simulated::with(|kernel| kernel.now_ms) {
        return now;
    }
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    let function = CLOCK_GETTIME.resolve(SYMBOL, get_time_by_system_call as *mut ());
    // SAFETY: the pointer is some `clock_gettime`, and `time` is valid for its result.
    unsafe {
        let clock_gettime: ClockGettime = std::mem::transmute(function);
        clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time);
    }
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}
