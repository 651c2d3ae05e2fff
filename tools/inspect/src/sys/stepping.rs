//! Running a thread one instruction at a time, and seeing its system calls before the kernel does.
//!
//! Only x86-64 lets a process step itself. Elsewhere [`IS_POSSIBLE`] is false, and the rest does nothing.

use std::sync::atomic::AtomicBool;

use libc::ucontext_t;

use super::{maps, own_code, syscall};

pub const IS_POSSIBLE: bool = cfg!(target_arch = "x86_64");
/// The code of the `SIGSYS` for a diverted call.
pub const DIVERTED: i32 = 2;

/// While `switch` is on, this thread's system calls from outside this library raise `SIGSYS`
/// instead. False before Linux 5.11.
pub fn divert_system_calls(switch: &'static AtomicBool) -> bool {
    const SET_SYSCALL_USER_DISPATCH: usize = 59;
    let (code, switch) = (own_code(), switch.as_ptr().expose_provenance());
    let arguments = [
        SET_SYSCALL_USER_DISPATCH,
        1,
        code.start,
        code.len(),
        switch,
        0,
    ];
    // SAFETY: the switch is a byte that is 0 or 1, and lasts as long as the thread.
    unsafe { syscall(libc::SYS_prctl, arguments) }.is_ok()
}

/// Whether the instruction at `pc` has a VEX or EVEX prefix.
pub fn is_wide_vector_instruction(pc: usize) -> bool {
    matches!(maps::read_at(pc), Some([0xc4 | 0xc5 | 0x62]))
}

#[cfg(target_arch = "x86_64")]
const TRAP_FLAG: i64 = 1 << 8;

pub fn is_set(_context: &ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    return _context.uc_mcontext.gregs[libc::REG_EFL as usize] & TRAP_FLAG != 0;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether a diverted call returns once, changes no mapping or signal state, and leaves the kernel
/// with no pointer into the process.
pub fn is_plain_io(_context: &ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use libc::*;
        const CALLS: [c_long; 16] = [
            SYS_read,
            SYS_write,
            SYS_readv,
            SYS_writev,
            SYS_pread64,
            SYS_pwrite64,
            SYS_recvfrom,
            SYS_sendto,
            SYS_openat,
            SYS_close,
            SYS_lseek,
            SYS_fstat,
            SYS_newfstatat,
            SYS_statx,
            SYS_access,
            SYS_getrandom,
        ];
        let [number, request] =
            [REG_RAX, REG_RSI].map(|index| _context.uc_mcontext.gregs[index as usize]);
        // stdio asks whether a stream is a terminal.
        CALLS.contains(&number) || number == SYS_ioctl && request as Ioctl == TCGETS
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Whether the interrupted code raises `SIGTRAP` after its next instruction.
pub fn set(_context: &mut ucontext_t, _is_stepping: bool) {
    #[cfg(target_arch = "x86_64")]
    {
        let flags = &mut _context.uc_mcontext.gregs[libc::REG_EFL as usize];
        *flags = if _is_stepping {
            *flags | TRAP_FLAG
        } else {
            *flags & !TRAP_FLAG
        };
    }
}

pub fn repeat_system_call(_context: &mut ucontext_t) {
    #[cfg(target_arch = "x86_64")]
    {
        _context.uc_mcontext.gregs[libc::REG_RIP as usize] -= 2;
    }
}

/// Leaves a signal handler by a system call of this library's own.
///
/// # Safety
/// The context is the running handler's, and nothing in its frames needs dropping.
pub unsafe fn resume(_context: &mut ucontext_t) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the kernel expects the stack pointer at the context.
    unsafe {
        std::arch::asm!("mov rsp, {}", "syscall", in(reg) _context, in("rax") libc::SYS_rt_sigreturn, options(noreturn));
    }
}
