//! One thread that glibc does not know of.
//!
//! After a `pthread_create`, glibc and libstdc++ take every mutex, stream lock and reference count
//! atomically for good, which costs a program such as SQLite a tenth of its time. This thread is a
//! plain `clone`, so the program stays single-threaded in their eyes.
//!
//! Its thread-local storage is all zeros. It may use `errno`, this library's locks and collections,
//! and raw system calls. It must not call `malloc`, or anything in glibc that has state.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::memory::private;
use crate::sys::{self, errno};

const STACK: usize = 256 << 10;
/// More than this library's thread-local storage, than glibc's, and than its thread descriptor.
const MARGIN: usize = 16 << 10;
/// Those of `pthread_create`, which are all that emulators know.
const FLAGS: c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SETTLS;

static ID: AtomicI32 = AtomicI32::new(0);

/// `| stack | storage | thread pointer | storage |`, since the ABIs differ on which side it is.
struct Home {
    stack_top: usize,
    thread_pointer: usize,
}

impl Home {
    fn new() -> Option<Self> {
        thread_local!(static OWN: u8 = const { 0 });
        // SAFETY: the call has no preconditions.
        let locals = [
            OWN.with(ptr::from_ref).addr(),
            unsafe { libc::__errno_location() }.addr(),
        ];
        let [own, libc] = locals.map(|local| local.abs_diff(sys::thread_pointer()));
        let reach = sys::round_up(own.max(libc) + MARGIN, sys::page_size());
        let stack_top = private::zeros(STACK + 2 * reach)? + STACK;
        let thread_pointer = stack_top + reach;
        // SAFETY: the word is in the new memory. x86-64 reads the thread pointer from there.
        unsafe { sys::at(thread_pointer).write(thread_pointer) };
        Some(Self {
            stack_top,
            thread_pointer,
        })
    }
}

/// Starts the thread with every signal blocked, and says whether that worked.
///
/// # Safety
/// This process has no such thread, and `run` keeps to what one may do.
pub unsafe fn start(run: fn()) -> bool {
    extern "C" fn enter(run: *mut c_void) -> c_int {
        // SAFETY: from here on the thread has an empty table of descriptors to itself, so what it
        // opens cannot take a number that the program expects. `run` is the function passed below.
        unsafe {
            let own_table = libc::CLOSE_RANGE_UNSHARE as usize;
            _ = sys::syscall(
                libc::SYS_close_range,
                [0, u32::MAX as usize, own_table, 0, 0, 0],
            );
            let name = c"kerf-profile".as_ptr().expose_provenance();
            _ = sys::syscall(
                libc::SYS_prctl,
                [libc::PR_SET_NAME as usize, name, 0, 0, 0, 0],
            );
            std::mem::transmute::<*mut c_void, fn()>(run)();
        }
        0
    }
    static HOME: OnceLock<Option<Home>> = OnceLock::new();
    let Some(home) = HOME.get_or_init(Home::new) else {
        return false;
    };
    let (stack, no_id) = (home.stack_top as *mut c_void, ptr::null_mut::<c_int>());
    let before = sys::block_signals(!0);
    // SAFETY: no other thread uses this home, and `enter` takes a function.
    let id = errno::preserve(|| unsafe {
        libc::clone(
            enter,
            stack,
            FLAGS,
            run as *mut c_void,
            no_id,
            home.thread_pointer,
            no_id,
        )
    });
    ID.store(id, Relaxed);
    sys::block_signals(before);
    id > 0
}

/// Waits until the thread has ended and the kernel has forgotten it.
pub fn join() {
    let probe = [
        std::process::id() as usize,
        ID.load(Relaxed) as usize,
        0,
        0,
        0,
        0,
    ];
    let pause = libc::timespec {
        tv_sec: 0,
        tv_nsec: 10_000,
    };
    // SAFETY: signal 0 is never delivered, and the pause is only read.
    unsafe {
        while sys::syscall(libc::SYS_tgkill, probe).is_ok() {
            let pause = (&raw const pause).expose_provenance();
            _ = sys::syscall(libc::SYS_nanosleep, [pause, 0, 0, 0, 0, 0]);
        }
    }
}
