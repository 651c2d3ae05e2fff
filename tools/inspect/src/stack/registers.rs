//! The registers that unwinding needs, on each processor.

use std::arch::asm;

use gimli::Register;

use super::modules::Object;
use crate::sys::maps;

#[cfg(target_arch = "x86_64")]
pub const SP: Register = gimli::X86_64::RSP;
#[cfg(target_arch = "x86_64")]
pub const FP: Register = gimli::X86_64::RBP;
#[cfg(target_arch = "aarch64")]
pub const SP: Register = gimli::AArch64::SP;
#[cfg(target_arch = "aarch64")]
pub const FP: Register = gimli::AArch64::X29;

#[derive(Clone, Copy)]
pub struct Registers {
    /// An address inside the current instruction: for a caller, its call.
    pub pc: usize,
    pub sp: usize,
    /// Where the frame pointer is stored. Most code uses the register for other things, so it is
    /// read only when a frame depends on it.
    pub fp_slot: usize,
    /// The return address of an AArch64 function that has not stored it.
    pub link: Option<usize>,
}

impl Registers {
    pub fn at_call(pc: usize, sp: usize, frame_pointer: &usize) -> Self {
        Self {
            pc,
            sp,
            fp_slot: frame_pointer as *const usize as usize,
            link: None,
        }
    }

    /// Whether a return address is where a call leaves it, as after a call through a bad pointer.
    pub fn has_just_been_called(&self) -> bool {
        let pushed = || maps::read_at(self.sp).map(usize::from_ne_bytes);
        self.link
            .or_else(pushed)
            .and_then(Object::containing)
            .is_some()
    }

    #[cfg(target_arch = "x86_64")]
    pub fn interrupted(context: &libc::ucontext_t) -> Self {
        let saved = &context.uc_mcontext.gregs;
        Self {
            pc: saved[libc::REG_RIP as usize] as usize,
            sp: saved[libc::REG_RSP as usize] as usize,
            fp_slot: &raw const saved[libc::REG_RBP as usize] as usize,
            link: None,
        }
    }

    #[cfg(target_arch = "aarch64")]
    pub fn interrupted(context: &libc::ucontext_t) -> Self {
        let saved = &context.uc_mcontext;
        Self {
            pc: saved.pc as usize,
            sp: saved.sp as usize,
            fp_slot: &raw const saved.regs[29] as usize,
            link: Some(saved.regs[30] as usize),
        }
    }
}

/// The program counter and stack pointer of the function that this is inlined into.
#[inline(always)]
pub fn here(frame_pointer: &mut usize) -> (usize, usize) {
    let (pc, sp);
    // SAFETY: this reads registers and writes only `frame_pointer`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov [{slot}], rbp", "lea {pc}, [rip]", "mov {sp}, rsp",
            slot = in(reg) frame_pointer, pc = lateout(reg) pc, sp = lateout(reg) sp,
            options(preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "str x29, [{slot}]", "adr {pc}, .", "mov {sp}, sp",
            slot = in(reg) frame_pointer, pc = lateout(reg) pc, sp = lateout(reg) sp,
            options(preserves_flags),
        );
    }
    (pc, sp)
}

/// Removes the signature that AArch64 may keep in a return address's top bits.
#[inline(always)]
pub fn unsigned(word: usize) -> usize {
    if cfg!(target_arch = "aarch64") {
        word & ((1 << 48) - 1)
    } else {
        word
    }
}
