//! What the tools need from the processor that Rust has no words for.

use std::arch::{asm, naked_asm};

/// How much a function may keep below its stack pointer.
pub const RED_ZONE_BYTES: usize = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// Pushes the registers that a call preserves, and calls `work` with `argument` and the stack
/// pointer. Every pointer that the callers hold is then at or above that address.
#[unsafe(naked)]
pub extern "C" fn spill(argument: usize, work: extern "C" fn(usize, usize)) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbx",
        "push rbp",
        "push r12",
        "push r13",
        "push r14",
        "push r15",
        "push 0",
        ".cfi_def_cfa_offset 64",
        "mov rax, rsi",
        "mov rsi, rsp",
        "call rax",
        "add rsp, 56",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-160]!",
        ".cfi_def_cfa_offset 160",
        ".cfi_offset x29, -160",
        ".cfi_offset x30, -152",
        "stp x19, x20, [sp, #16]",
        "stp x21, x22, [sp, #32]",
        "stp x23, x24, [sp, #48]",
        "stp x25, x26, [sp, #64]",
        "stp x27, x28, [sp, #80]",
        "stp d8, d9, [sp, #96]",
        "stp d10, d11, [sp, #112]",
        "stp d12, d13, [sp, #128]",
        "stp d14, d15, [sp, #144]",
        "mov x2, x1",
        "mov x1, sp",
        "blr x2",
        "ldp x29, x30, [sp], #160",
        "ret",
        ".cfi_endproc",
    );
}

/// [`spill`] for a closure.
pub fn with_registers_spilled(mut work: &mut dyn FnMut(usize)) {
    spill((&raw mut work).expose_provenance(), call_closure);
}

extern "C" fn call_closure(closure: usize, sp: usize) {
    // SAFETY: both callers pass the address of such a reference, and wait for this to return.
    unsafe { (*(closure as *mut &mut dyn FnMut(usize)))(sp) }
}

/// Runs `work` on a stack of its own, for a signal's or a thread's may have little room left.
pub fn on_spare_stack(mut work: impl FnMut()) {
    const LEN: usize = 256 << 10;
    #[unsafe(naked)]
    unsafe extern "C" fn switch(closure: usize, top: usize) {
        #[cfg(target_arch = "x86_64")]
        naked_asm!(
            ".cfi_startproc",
            "push rbp", "mov rbp, rsp",
            ".cfi_def_cfa rbp, 16", ".cfi_offset rbp, -16",
            "mov rsp, rsi", "call {call}", "leave", "ret",
            ".cfi_endproc",
            call = sym call_closure,
        );
        #[cfg(target_arch = "aarch64")]
        naked_asm!(
            ".cfi_startproc",
            "stp x29, x30, [sp, #-16]!", "mov x29, sp",
            ".cfi_def_cfa x29, 16", ".cfi_offset x29, -16", ".cfi_offset x30, -8",
            "mov sp, x1", "bl {call}", "mov sp, x29", "ldp x29, x30, [sp], #16", "ret",
            ".cfi_endproc",
            call = sym call_closure,
        );
    }
    let mut stack = Vec::<u128>::new();
    if stack.try_reserve_exact(LEN / size_of::<u128>()).is_err() {
        return work();
    }
    let mut work: &mut dyn FnMut(usize) = &mut |_| work();
    let top = stack.as_mut_ptr().expose_provenance() + LEN;
    // SAFETY: the stack is aligned and this call's alone, and the closure has the expected type.
    unsafe { switch((&raw mut work).expose_provenance(), top) };
}

/// Where a handler installed without glibc's help returns to.
#[unsafe(naked)]
pub unsafe extern "C" fn return_from_signal() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x8, {}", "svc 0", const libc::SYS_rt_sigreturn);
}

/// Whether the access that raised a `SIGSEGV` was a write.
#[cfg(target_arch = "x86_64")]
pub fn fault_was_write(context: &libc::ucontext_t) -> bool {
    const WRITE: i64 = 1 << 1;
    context.uc_mcontext.gregs[libc::REG_ERR as usize] & WRITE != 0
}

/// Whether the access that raised a `SIGSEGV` was a write.
#[cfg(target_arch = "aarch64")]
pub fn fault_was_write(context: &libc::ucontext_t) -> bool {
    const SYNDROME_RECORD: u32 = 0x4553_5201;
    const WRITE: u64 = 1 << 6;
    // SAFETY: after `pstate` and padding come records of a tag and a size, ended by a tag of zero.
    unsafe {
        let mut record = (&raw const context.uc_mcontext.pstate).add(2).cast::<u32>();
        while *record != SYNDROME_RECORD && *record != 0 {
            record = record.byte_add(*record.add(1) as usize);
        }
        *record != 0 && *record.cast::<u64>().add(1) & WRITE != 0
    }
}

/// What a system call that a signal interrupted is about to return.
pub fn result_register(context: &libc::ucontext_t) -> i64 {
    #[cfg(target_arch = "x86_64")]
    return context.uc_mcontext.gregs[libc::REG_RAX as usize];
    #[cfg(target_arch = "aarch64")]
    return context.uc_mcontext.regs[0] as i64;
}

/// Steps over the last `len` bytes of a client request, and gives it a result. Only x86-64's are served.
pub fn finish_request(_context: &mut libc::ucontext_t, _len: usize, _result: Option<usize>) {
    #[cfg(target_arch = "x86_64")]
    {
        let registers = &mut _context.uc_mcontext.gregs;
        registers[libc::REG_RIP as usize] += _len as i64;
        if let Some(result) = _result {
            registers[libc::REG_RDX as usize] = result as i64;
        }
    }
}

/// Where a signal came.
pub fn program_counter(context: &libc::ucontext_t) -> usize {
    #[cfg(target_arch = "x86_64")]
    return context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize;
    #[cfg(target_arch = "aarch64")]
    return context.uc_mcontext.pc as usize;
}

/// The general registers of the code that a signal interrupted, and its stack pointer.
pub fn interrupted_registers(context: &libc::ucontext_t) -> (&[usize], usize) {
    let machine = &context.uc_mcontext;
    #[cfg(target_arch = "x86_64")]
    let (all, sp) = machine.gregs.split_at(libc::REG_RSP as usize);
    #[cfg(target_arch = "aarch64")]
    let (all, sp) = (&machine.regs[..], [machine.sp]);
    (bytemuck::cast_slice(all), sp[0] as usize)
}

/// Whether a signal came during a system call, where no pointer is in a vector register or below
/// the stack pointer. The kernel leaves the program counter at that instruction or after it.
pub fn was_in_system_call(context: &libc::ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    const CALL: [u8; 2] = [0x0f, 0x05];
    #[cfg(target_arch = "aarch64")]
    const CALL: [u8; 4] = 0xd400_0001_u32.to_le_bytes();
    let pc = program_counter(context);
    [pc.wrapping_sub(CALL.len()), pc]
        .into_iter()
        .any(|at| super::maps::read_at(at) == Some(CALL))
}

/// The values that may have raised a fault by being no address at all. The kernel does not say which.
#[cfg(target_arch = "x86_64")]
pub fn wild_pointers(
    info: &libc::siginfo_t,
    context: &libc::ucontext_t,
) -> impl Iterator<Item = usize> {
    // Compilers most often load a pointer into the registers that come last here.
    let registers = interrupted_registers(context).0.iter().copied();
    let (early, late) = (
        registers.clone().take(libc::REG_RCX as usize).rev(),
        registers.last(),
    );
    let pc = program_counter(context);
    let all = [Some(pc), target_in_memory(context)]
        .into_iter()
        .flatten()
        .chain(early)
        .chain(late);
    all.filter(move |_| {
        info.si_code == libc::SI_KERNEL || info.si_signo == libc::SIGSEGV && pc >> 56 != 0
    })
}

/// Where the interrupted instruction goes, if it is a return, or a call or a jump through
/// `[register + offset]`.
#[cfg(target_arch = "x86_64")]
fn target_in_memory(context: &libc::ucontext_t) -> Option<usize> {
    use libc::*;
    const BY_NUMBER: [i32; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let code = super::maps::read_at::<8>(program_counter(context))?;
    let (upper, form, rest) = match &code[..] {
        [0x41, 0xff, form, rest @ ..] => (8, form, rest),
        [0xff, form, rest @ ..] => (0, form, rest),
        [0xc3, ..] => {
            return super::maps::read_at(interrupted_registers(context).1)
                .map(usize::from_ne_bytes);
        }
        _ => return None,
    };
    let base = context.uc_mcontext.gregs[BY_NUMBER[upper + usize::from(form & 7)] as usize];
    // Register 4 stands for one more byte, which names the base again.
    let rest = &rest[usize::from(form & 7 == 4)..];
    let offset = match form >> 6 {
        0 => 0,
        1 => i32::from(rest[0] as i8),
        2 => i32::from_le_bytes(*rest.first_chunk()?),
        _ => return None,
    };
    super::maps::read_at(base.wrapping_add(offset.into()) as usize).map(usize::from_ne_bytes)
}

/// The values that may have raised a fault by being no address at all. The kernel drops the top byte.
#[cfg(target_arch = "aarch64")]
pub fn wild_pointers(
    info: &libc::siginfo_t,
    context: &libc::ucontext_t,
) -> impl Iterator<Item = usize> {
    // SAFETY: a fault has an address.
    let address = unsafe { info.si_addr() }.addr() << 8;
    let registers = interrupted_registers(context).0.iter().copied();
    registers.filter(move |value| (value << 8).abs_diff(address) < 1 << 22)
}

/// Clears the registers that a call need not preserve, but for the result's.
#[inline(always)]
pub fn clear_scratch_registers() {
    // SAFETY: the compiler is told of each. AArch64 names the address of a fault, and needs none of this.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!(
            "xor ecx, ecx", "xor edx, edx", "xor esi, esi", "xor edi, edi",
            "xor r8d, r8d", "xor r9d, r9d", "xor r10d, r10d", "xor r11d, r11d",
            out("rcx") _, out("rdx") _, out("rsi") _, out("rdi") _,
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
            options(nostack),
        );
    }
}
