//! Looking at the arguments of a variadic C function. One defined in Rust could neither step over a
//! `long double` nor jump to another with its arguments as they came.

use std::arch::naked_asm;

/// How an argument is passed.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Class {
    /// An integer or a pointer.
    Word,
    Double,
    LongDouble,
}

/// A `va_list`. On both processors a function that takes one gets its address.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arguments {
    word_offset: u32,
    vector_offset: u32,
    stack: usize,
    registers: usize,
}

#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Arguments {
    stack: usize,
    words_end: usize,
    vectors_end: usize,
    word_offset: i32,
    vector_offset: i32,
}

/// The bytes of argument registers, which [`forward`] saves in this order.
const WORDS: u8 = if cfg!(target_arch = "x86_64") {
    6 * 8
} else {
    8 * 8
};
const VECTORS: u8 = 8 * 16;

impl Arguments {
    /// The next argument's first word.
    ///
    /// # Safety
    /// There is one, of this class.
    pub unsafe fn next(&mut self, class: Class) -> usize {
        let place = self.next_register(class).unwrap_or_else(|| {
            let size = if class == Class::LongDouble { 16 } else { 8 };
            self.stack = self.stack.next_multiple_of(size) + size;
            self.stack - size
        });
        // SAFETY: by the caller's contract.
        unsafe { *(place as *const usize) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Arguments {
    pub fn new(registers: usize, stack: usize) -> Self {
        Self {
            word_offset: 0,
            vector_offset: WORDS.into(),
            stack,
            registers,
        }
    }

    fn next_register(&mut self, class: Class) -> Option<usize> {
        let (offset, end, size) = match class {
            Class::Word => (&mut self.word_offset, WORDS, 8),
            Class::Double => (&mut self.vector_offset, WORDS + VECTORS, 16),
            Class::LongDouble => return None,
        };
        (*offset < end.into())
            .then(|| self.registers + std::mem::replace(offset, *offset + size) as usize)
    }
}

#[cfg(target_arch = "aarch64")]
impl Arguments {
    pub fn new(registers: usize, stack: usize) -> Self {
        Self {
            stack,
            words_end: registers + usize::from(WORDS),
            vectors_end: registers + usize::from(WORDS + VECTORS),
            word_offset: -i32::from(WORDS),
            vector_offset: -i32::from(VECTORS),
        }
    }

    fn next_register(&mut self, class: Class) -> Option<usize> {
        let (offset, end, size) = match class {
            Class::Word => (&mut self.word_offset, self.words_end, 8),
            Class::Double | Class::LongDouble => (&mut self.vector_offset, self.vectors_end, 16),
        };
        (*offset < 0)
            .then(|| end - std::mem::replace(offset, *offset + size).unsigned_abs() as usize)
    }
}

/// Exports `$name`, which shows all its arguments to `unsafe fn $inspect(&mut Arguments) -> usize`
/// and then jumps, with the arguments as they were, to the address that this returns.
macro_rules! inspect_then_forward {
    ($name:ident, $inspect:ident) => {
        unsafe extern "C" fn enter(registers: usize, stack: usize) -> usize {
            // SAFETY: `forward` has saved the registers there.
            unsafe { $inspect(&mut $crate::sys::variadic::Arguments::new(registers, stack)) }
        }

        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc", "lea r11, [rip + {0}]", "jmp {1}", ".cfi_endproc",
                sym enter, sym $crate::sys::variadic::forward,
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                ".cfi_startproc", "adrp x9, {0}", "add x9, x9, :lo12:{0}", "b {1}", ".cfi_endproc",
                sym enter, sym $crate::sys::variadic::forward,
            );
        }
    };
}
pub(crate) use inspect_then_forward;

/// Saves the argument registers, and calls the function in a scratch register with their address
/// and that of the arguments on the stack.
#[unsafe(naked)]
pub unsafe extern "C" fn forward() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 184",
        ".cfi_def_cfa_offset 192",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "mov [rsp + 176], rax",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movups [rsp + 48 + 16 * \\n], xmm\\n",
        ".endr",
        "mov rdi, rsp",
        "lea rsi, [rsp + 192]",
        "call r11",
        "mov r11, rax",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "mov rdx, [rsp + 16]",
        "mov rcx, [rsp + 24]",
        "mov r8, [rsp + 32]",
        "mov r9, [rsp + 40]",
        "mov rax, [rsp + 176]",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movups xmm\\n, [rsp + 48 + 16 * \\n]",
        ".endr",
        "add rsp, 184",
        ".cfi_def_cfa_offset 8",
        "jmp r11",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-208]!",
        ".cfi_def_cfa_offset 208",
        ".cfi_offset x29, -208",
        ".cfi_offset x30, -200",
        "stp x0, x1, [sp, #16]",
        "stp x2, x3, [sp, #32]",
        "stp x4, x5, [sp, #48]",
        "stp x6, x7, [sp, #64]",
        "stp q0, q1, [sp, #80]",
        "stp q2, q3, [sp, #112]",
        "stp q4, q5, [sp, #144]",
        "stp q6, q7, [sp, #176]",
        "add x0, sp, #16",
        "add x1, sp, #208",
        "blr x9",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x2, x3, [sp, #32]",
        "ldp x4, x5, [sp, #48]",
        "ldp x6, x7, [sp, #64]",
        "ldp q0, q1, [sp, #80]",
        "ldp q2, q3, [sp, #112]",
        "ldp q4, q5, [sp, #144]",
        "ldp q6, q7, [sp, #176]",
        "ldp x29, x30, [sp], #208",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "br x16",
        ".cfi_endproc",
    );
}
