//! One word of thread-local storage.
//!
//! `thread_local!` will not do. In a shared library it goes through `__tls_get_addr`, which is slow
//! and may allocate. The compiler also keeps its address across calls, after which a fiber may be on
//! another thread: so whatever here depends on the thread is `readonly`, and never `nomem`.
//!
//! kerf's own libraries use the initial-exec model. The crate uses a TLS descriptor, because one
//! initial-exec word makes all of a library's TLS static, and `dlopen` has little of that to give.

use std::arch::asm;

/// Defines the thread-local word, which in each new thread holds the address of `$initial`.
macro_rules! define_word {
    ($initial:path) => {
        std::arch::global_asm!(
            ".pushsection .tdata.kerf_thread_word, \"awT\", @progbits",
            ".balign 8",
            ".globl kerf_thread_word",
            ".hidden kerf_thread_word",
            ".type kerf_thread_word, @tls_object",
            "kerf_thread_word: .quad {initial}",
            ".size kerf_thread_word, 8",
            ".popsection",
            initial = sym $initial,
        );
    };
}
pub(crate) use define_word;

/// The word's distance from the thread pointer, which is the same in every thread.
#[cfg(feature = "initial-exec")]
#[inline(always)]
fn offset() -> usize {
    let offset;
    // SAFETY: this reads a table entry that the loader filled in before any code ran.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr [rip + kerf_thread_word@GOTTPOFF]",
            out(reg) offset,
            options(pure, nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "adrp {0}, :gottprel:kerf_thread_word",
            "ldr {0}, [{0}, #:gottprel_lo12:kerf_thread_word]",
            out(reg) offset,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    offset
}

/// The word's distance from this thread's pointer. In an executable the linker makes it a constant.
#[cfg(not(feature = "initial-exec"))]
#[inline(always)]
fn offset() -> usize {
    let offset;
    // SAFETY: this is the ABI's call of a TLS descriptor, which keeps the other registers. On
    // x86-64, glibc before 2.40 loses some of the vector registers when it allocates the block.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "lea rax, [rip + kerf_thread_word@TLSDESC]",
            "call qword ptr [rax + kerf_thread_word@TLSCALL]",
            out("rax") offset,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
            out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
            out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
            out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _,
            out("zmm20") _, out("zmm21") _, out("zmm22") _, out("zmm23") _,
            out("zmm24") _, out("zmm25") _, out("zmm26") _, out("zmm27") _,
            out("zmm28") _, out("zmm29") _, out("zmm30") _, out("zmm31") _,
            out("k1") _, out("k2") _, out("k3") _, out("k4") _,
            out("k5") _, out("k6") _, out("k7") _,
            options(pure, readonly),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "adrp x0, :tlsdesc:kerf_thread_word",
            "ldr x1, [x0, #:tlsdesc_lo12:kerf_thread_word]",
            "add x0, x0, #:tlsdesc_lo12:kerf_thread_word",
            ".tlsdesccall kerf_thread_word",
            "blr x1",
            out("x0") offset,
            out("x1") _,
            out("x30") _,
            options(pure, readonly),
        );
    }
    offset
}

/// An address that differs between living threads, and that a forked child keeps.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the thread pointer here.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(pure, readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, readonly, nostack, preserves_flags));
    }
    pointer
}

#[inline(always)]
fn word() -> *mut *const () {
    std::ptr::with_exposed_provenance_mut(thread_pointer().wrapping_add(offset()))
}

#[inline(always)]
pub fn get() -> *const () {
    // SAFETY: the word belongs to this thread. On x86-64 the segment prefix saves a load.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            let value;
            asm!(
                "mov {0}, fs:[{0}]",
                inout(reg) offset() as *const () => value,
                options(pure, readonly, nostack, preserves_flags),
            );
            value
        }
        #[cfg(target_arch = "aarch64")]
        word().read()
    }
}

pub(crate) fn set(value: *const ()) {
    // SAFETY: the word belongs to this thread.
    unsafe { word().write(value) }
}

// libkerf_inspect.so is linked with `--wrap=__tls_get_addr`. The word above already forces all
// of a library's TLS to be static, so `thread_local!` can be answered by arithmetic instead of by
// the loader. AArch64's TLS descriptors do this unasked.
#[cfg(all(target_arch = "x86_64", feature = "initial-exec"))]
std::arch::global_asm!(
    ".pushsection .text.kerf_tls_get_addr, \"ax\", @progbits",
    ".globl __wrap___tls_get_addr",
    ".hidden __wrap___tls_get_addr",
    "__wrap___tls_get_addr:",
    "mov rax, qword ptr [rip + kerf_thread_word@GOTTPOFF]",
    "add rax, fs:0",
    "add rax, [rdi + 8]",
    "sub rax, [rip + 2f]",
    "ret",
    "2: .quad kerf_thread_word@DTPOFF",
    ".popsection",
);
