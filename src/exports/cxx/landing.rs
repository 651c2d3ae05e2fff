//! The frames that C++ exceptions pass through or land in, since none may pass through Rust.

use std::arch::naked_asm;

use super::slow::next_step;
use super::{Form, Library, runtime};

/// The slow path of `new`. It keeps its arguments on the stack as a `Request`, and does what
/// `next_step` says: calls a handler and asks again, or jumps to a function with them.
///
/// # Safety
/// The arguments are those of `form`.
#[unsafe(naked)]
pub unsafe extern "C" fn drive<L: Library>(_: usize, _: usize, _: usize, form: Form) -> *mut u8 {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rcx", "push rdx", "push rsi", "push rdi", "push rax", ".cfi_def_cfa_offset 48",
        "2: lea rdi, [rsp + 8]", "call {next_step}",
        "test dl, dl", "jz 3f",
        "call rax", "jmp 2b",
        "3: pop rdi", "pop rdi", "pop rsi", "pop rdx", "pop rcx", ".cfi_def_cfa_offset 8",
        "jmp rax",
        ".cfi_endproc",
        next_step = sym next_step::<L>,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "hint 34", // bti c
        "stp x29, x30, [sp, #-48]!", "mov x29, sp",
        ".cfi_def_cfa_offset 48", ".cfi_offset x29, -48", ".cfi_offset x30, -40",
        "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]",
        "2: add x0, sp, #16", "bl {next_step}",
        "mov x16, x0", "tbz w1, #0, 3f",
        "blr x16", "b 2b",
        "3: ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]", "ldp x29, x30, [sp], #48",
        ".cfi_def_cfa_offset 0", ".cfi_restore x29", ".cfi_restore x30",
        "br x16",
        ".cfi_endproc",
        next_step = sym next_step::<L>,
    );
}

/// `try { return drive(...); } catch (...) { return nullptr; }`
///
/// # Safety
/// As for `drive`.
#[unsafe(naked)]
#[allow(
    named_asm_labels,
    reason = "the directives take no numbers, and a library has one copy"
)]
pub unsafe extern "C" fn drive_and_catch<L: Library>(
    _: usize,
    _: usize,
    _: usize,
    form: Form,
) -> *mut u8 {
    naked_asm!(
        ".cfi_startproc",
        // Both addresses are four bytes, relative to where they are stored.
        ".cfi_personality 0x1b, .Lkerf_personality",
        ".cfi_lsda 0x1b, .Lkerf_handlers",
        // 2 is the start, 3 to 4 the call, and 5 where an exception lands.
        #[cfg(target_arch = "x86_64")]
        "2: push rax
            .cfi_def_cfa_offset 16
         3: call {drive}
         4: pop rcx
            ret
         5: mov rdi, rax
            call {discard}
            jmp 4b
         .Lkerf_personality: jmp {personality}",
        #[cfg(target_arch = "aarch64")]
        "2: hint 34
            stp x29, x30, [sp, #-16]!
            mov x29, sp
            .cfi_def_cfa_offset 16
            .cfi_offset x29, -16
            .cfi_offset x30, -8
         3: bl {drive}
         4: ldp x29, x30, [sp], #16
            ret
         5: hint 36
            bl {discard}
            b 4b
         .Lkerf_personality: hint 34
            b {personality}",
        ".cfi_endproc",
        // No base for the landing, types of four bytes that end 13 bytes on, and one call of 4 bytes.
        ".balign 4",
        ".Lkerf_handlers: .byte 0xff, 0x03, 13, 0x01, 4",
        ".byte 3b - 2b, 4b - 3b, 5b - 2b, 1",
        // Its only action is to catch the first type, which is null: anything.
        ".byte 1, 0, 0",
        ".4byte 0",
        drive = sym drive::<L>,
        discard = sym runtime::discard,
        personality = sym runtime::personality,
    );
}
