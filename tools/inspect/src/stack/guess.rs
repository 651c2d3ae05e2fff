//! Getting past code that has no `.eh_frame` entry, as a JIT compiler's has not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::rule::{Base, Place, Rule};
use crate::sys::maps;

/// A frame pointer that leads further than this is some other use of the register.
pub const LONGEST_FRAME: usize = 64 << 10;
/// `add $8, %rsp; ret`: how the trampolines of Python's `-X perf` end. They keep no frame pointer.
const TRAMPOLINE_END: [u8; 5] = [0x48, 0x83, 0xc4, 0x08, 0xc3];

static ENABLED: AtomicBool = AtomicBool::new(false);

/// For a tool that would rather have a doubtful caller than none.
pub fn follow_generated_code() {
    ENABLED.store(true, Relaxed);
}

/// For the call whose last byte is at `pc`.
pub fn rule(pc: usize) -> Option<Rule> {
    let code = pc.wrapping_add(1);
    let last = code.wrapping_add(TRAMPOLINE_END.len() - 1);
    (ENABLED.load(Relaxed) && maps::is_readable(code) && maps::is_readable(last)).then_some(())?;
    // SAFETY: those bytes are mapped, and stay so while they are on the stack.
    let next = unsafe { (code as *const [u8; TRAMPOLINE_END.len()]).read_volatile() };
    let is_trampoline = cfg!(target_arch = "x86_64") && next == TRAMPOLINE_END;
    let at = |base, offset| Place { base, offset };
    Some(Rule {
        cfa: at(if is_trampoline { Base::Sp } else { Base::Fp }, 16),
        cfa_is_stored: false,
        return_address: Some(at(Base::Cfa, -8)),
        frame_pointer: (!is_trampoline).then_some(at(Base::Cfa, -16)),
        is_signal: false,
        is_guess: true,
    })
}
