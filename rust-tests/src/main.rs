//! Runs the case that its first argument names.

#[cfg(target_env = "gnu")]
mod fiber;

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{CStr, CString};
use std::hint::black_box;
use std::thread;

#[global_allocator]
static ALLOCATOR: kerf::Kerf = kerf::Kerf;

fn use_heap() {
    let blocks: Vec<_> = (1..200_u8)
        .map(|byte| vec![byte; usize::from(byte).pow(2)])
        .collect();
    for (block, byte) in black_box(blocks).iter().zip(1..) {
        assert_eq!((block[0], block[block.len() - 1]), (byte, byte));
    }
}

fn threads_end() {
    for _ in 0..300 {
        thread::spawn(use_heap).join().unwrap();
    }
    let resident = kerf::stats().resident;
    assert!(resident < 32 << 20, "{resident} bytes are resident");
}

fn fork_among_threads() {
    thread::spawn(|| {
        loop {
            use_heap();
        }
    });
    for _ in 0..50 {
        let mut status = -1;
        // SAFETY: the child uses only the heap.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                use_heap();
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}

fn double_free() {
    let layout = Layout::new::<[u8; 40]>();
    // SAFETY: kerf stops the program before the second one does anything.
    unsafe {
        let block = ALLOCATOR.alloc(layout);
        ALLOCATOR.dealloc(black_box(block), layout);
        ALLOCATOR.dealloc(black_box(block), layout);
    }
}

fn plugin_loads(path: &str) {
    // SAFETY: the plugin is this package's library, and has the function with this type.
    let count = unsafe {
        let plugin = libc::dlopen(CString::new(path).unwrap().as_ptr(), libc::RTLD_NOW);
        assert!(!plugin.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        let count = libc::dlsym(plugin, c"plugin_count".as_ptr());
        std::mem::transmute::<*mut libc::c_void, extern "C" fn(f64) -> f64>(count)
    };
    for _ in 0..3 {
        let counts = thread::spawn(move || [count(0.25), count(0.25)]).join();
        assert_eq!(counts.unwrap(), [0.5, 1.0]);
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["threads_end"] => threads_end(),
        ["fork_among_threads"] => fork_among_threads(),
        ["double_free"] => double_free(),
        ["plugin_loads", path] => plugin_loads(path),
        #[cfg(target_env = "gnu")]
        ["fiber_changes_threads"] => fiber::changes_threads(),
        _ => panic!("{arguments:?} is no case"),
    }
}
