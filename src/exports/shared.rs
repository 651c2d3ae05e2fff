//! What only a shared library has.

use std::ffi::{c_char, c_int, c_void};

use crate::sys;

pub type Main = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;
type Opaque = *mut c_void;

/// Makes the crate a shared library that a program can be linked with or have preloaded. The
/// program's `main` is replaced by what the argument, a `fn(Main) -> Main`, makes of it.
#[macro_export]
macro_rules! export_as_shared_library {
    ($wrap_main:expr) => {
        // Under `--as-needed` a linker drops a library that the program's own code does not call,
        // and a C++ program may never call `malloc` by name. Every program calls this.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn __libc_start_main(
            main: $crate::tool::parts::Main,
            argc: ::std::ffi::c_int,
            argv: *mut ::std::ffi::c_void,
            init: *mut ::std::ffi::c_void,
            fini: *mut ::std::ffi::c_void,
            loader_fini: *mut ::std::ffi::c_void,
            stack_end: *mut ::std::ffi::c_void,
        ) -> ::std::ffi::c_int {
            let main = $wrap_main(main);
            let rest = [argv, init, fini, loader_fini, stack_end];
            // SAFETY: the caller's contract is passed on.
            unsafe { $crate::tool::parts::start_main(main, argc, rest) }
        }

        // std refers to an unwinder, and loading libgcc_s.so for it would slow every `exec`.
        #[cfg(panic = "abort")]
        #[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
        unsafe extern "C" {}

        // That unwinder is never used, and may want this of glibc 2.35. It finds nothing.
        ::std::arch::global_asm!(
            ".pushsection .text.kerf_find_object, \"ax\", @progbits",
            ".balign 4",
            ".globl _dl_find_object",
            ".hidden _dl_find_object",
            #[cfg(target_arch = "x86_64")]
            "_dl_find_object: mov eax, -1",
            #[cfg(target_arch = "aarch64")]
            "_dl_find_object: mov w0, -1",
            "ret",
            ".popsection",
        );

        // The loader fills in the first thread's TLS only after relocating the program, whose IFUNC
        // resolvers may allocate. It relocates kerf before that, so a resolver here sets the word.
        #[cfg(target_env = "gnu")]
        ::std::arch::global_asm!(
            ".pushsection .text.kerf_resolver, \"ax\", @progbits",
            ".balign 4",
            ".type kerf_resolver, @gnu_indirect_function",
            #[cfg(target_arch = "x86_64")]
            "kerf_resolver: jmp {set}",
            #[cfg(target_arch = "aarch64")]
            "kerf_resolver: b {set}",
            ".section .data.rel.ro.kerf_resolver, \"awR\", @progbits",
            ".balign 8",
            ".quad kerf_resolver",
            ".popsection",
            set = sym kerf_set_first_word,
        );

        #[cfg(target_env = "gnu")]
        unsafe extern "C" fn kerf_set_first_word() {
            // SAFETY: only the resolver comes here.
            unsafe { $crate::tool::parts::set_first_word() }
        }
    };
}

/// # Safety
/// The arguments are those of `__libc_start_main`.
#[inline(always)]
pub unsafe fn start_main(main: Main, argc: c_int, [a, b, c, d, e]: [Opaque; 5]) -> c_int {
    type Start = unsafe extern "C" fn(Main, c_int, Opaque, Opaque, Opaque, Opaque, Opaque) -> c_int;
    let Some(next) = sys::elf::next_definition("__libc_start_main") else {
        sys::fatal(format_args!("the C library has no __libc_start_main"));
    };
    // SAFETY: the loader came here first, so the C library's is later in its order, and has this type.
    unsafe { std::mem::transmute::<usize, Start>(next)(main, argc, a, b, c, d, e) }
}
