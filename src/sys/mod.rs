//! What kerf needs from the kernel and from the C library.
//!
//! Nothing here allocates or changes `errno` unasked, so all of it may be used inside `malloc`.

pub mod clib;
mod clock;
mod cpu;
pub mod discard;
pub mod elf;
mod environment;
pub mod errno;
mod lease;
mod line;
mod lock;
mod memory;
#[cfg(any(test, fuzzing))]
pub mod simulated;
pub mod tls;
mod vdso;

use std::sync::atomic::AtomicU32;
use std::time::Duration;

pub use clock::now_ms;
pub use cpu::{get_cpu_index, wait_for_pending_stores};
pub use environment::Environment;
pub use lease::Lease;
pub use line::{Line, fatal};
pub use lock::{
    Freeze, Mutex, MutexGuard, STATE_OFFSET, abandon_locks, allow_uncounted_threads,
    guarded_offset, lock_spinning, lock_unless_frozen, reset_after_fork, this_thread,
};
pub use memory::*;

/// Makes a system call directly: glibc's wrappers, `syscall` included, get interposed by code that
/// allocates, and some are cancellation points. The error is an `errno` value.
///
/// # Safety
/// The call must be sound with these arguments.
#[inline]
pub unsafe fn syscall(number: libc::c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize, i32> {
    #[cfg(any(test, fuzzing))]
    if let Some(result) = simulated::syscall(number, [a, b, c, d, e, f]) {
        return result;
    }
    let result: isize;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "svc 0",
            inlateout("x0") a => result,
            in("x8") number, in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) {
        Err(-result as i32)
    } else {
        Ok(result as usize)
    }
}

/// `FUTEX_WAIT` or `FUTEX_WAKE` on a word of this process's. Says whether the limit ran out.
#[inline]
pub fn futex(word: &AtomicU32, operation: i32, value: u32, limit: Option<Duration>) -> bool {
    let limit = limit.map(|limit| libc::timespec {
        tv_sec: limit.as_secs() as i64,
        tv_nsec: limit.subsec_nanos().into(),
    });
    let limit = (limit.as_ref()).map_or(0, |limit| std::ptr::from_ref(limit).expose_provenance());
    let operation = (operation | libc::FUTEX_PRIVATE_FLAG) as usize;
    let word = word.as_ptr().expose_provenance();
    let arguments = [word, operation, value as usize, limit, 0, 0];
    // SAFETY: waiting and waking only read the word and the limit.
    unsafe { syscall(libc::SYS_futex, arguments) == Err(libc::ETIMEDOUT) }
}

/// The return address of the function that this is inlined in, while that has no frame. Otherwise
/// it is some other word, so it will only do as a hint.
#[inline(always)]
pub fn return_address() -> usize {
    let address;
    // SAFETY: the word at the stack pointer can always be read.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, [rsp]", out(reg) address, options(pure, readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mov {}, x30", out(reg) address, options(pure, readonly, nostack, preserves_flags));
    }
    address
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let sp;
    // SAFETY: this only copies a register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, rsp", out(reg) sp, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mov {}, sp", out(reg) sp, options(nomem, nostack, preserves_flags));
    }
    sp
}

/// Starts to fetch the cache line at `address`, which need not be mapped.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}

/// Marks a point between two steps where the model checker should try running other threads.
#[inline(always)]
pub fn may_be_preempted() {
    #[cfg(test)]
    simulated::threads::switch();
}

/// Sleeps through a call that every sandbox allows, and says whether the whole time has passed.
pub fn sleep(time: Duration) -> bool {
    futex(&AtomicU32::new(0), libc::FUTEX_WAIT, 0, Some(time))
}

/// 2^64 divided by the golden ratio: the multiplier for Fibonacci hashing.
pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
