//! Blocking and sending signals by the kernel's own calls. glibc's would leave out glibc's signals.

use kerf::tool::sys::syscall;

/// The one with which glibc repeats `setuid` in each thread, and the tools stop threads.
pub const STOP_SIGNAL: i32 = 33;

pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

fn change_mask(how: i32, mask: u64) -> u64 {
    let mut old = 0_u64;
    let (new_at, old_at) = (&raw const mask as usize, &raw mut old as usize);
    // SAFETY: both masks have the size given.
    _ = unsafe {
        syscall(
            libc::SYS_rt_sigprocmask,
            [how as usize, new_at, old_at, 8, 0, 0],
        )
    };
    old
}

/// Blocks these and no others. Returns the mask that it replaces.
pub fn block_signals(mask: u64) -> u64 {
    change_mask(libc::SIG_SETMASK, mask)
}

pub fn blocked_signals() -> u64 {
    change_mask(libc::SIG_BLOCK, 0)
}

pub fn unblock_signals(mask: u64) {
    change_mask(libc::SIG_UNBLOCK, mask);
}

pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let old = block_signals(u64::MAX);
    let result = work();
    block_signals(old);
    result
}

/// Runs `work` with the program's handlers held back. The thread can still be stopped.
pub fn without_handlers<T>(work: impl FnOnce() -> T) -> T {
    let old = change_mask(libc::SIG_BLOCK, !signal_bit(STOP_SIGNAL));
    let result = work();
    block_signals(old);
    result
}

pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// Sends a signal to a thread of this process. The error is an `errno` value.
pub fn queue_signal(thread: u32, info: &libc::siginfo_t) -> Result<usize, i32> {
    let (process, signal) = (std::process::id() as usize, info.si_signo as usize);
    let arguments = [
        process,
        thread as usize,
        signal,
        std::ptr::from_ref(info) as usize,
        0,
        0,
    ];
    // SAFETY: the kernel only reads `info`.
    unsafe { syscall(libc::SYS_rt_tgsigqueueinfo, arguments) }
}
