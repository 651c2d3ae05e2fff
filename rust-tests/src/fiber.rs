//! A fiber that is inlined with the allocator, and resumes on another thread than it began on.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::ucontext_t;

const HOPS: usize = 4;

// SAFETY: zeros are a valid context, which is filled in before it is used.
static mut CONTEXTS: [ucontext_t; 2] = unsafe { std::mem::zeroed() };
const FIBER: usize = 0;
const THREAD: usize = 1;

fn context(which: usize) -> *mut ucontext_t {
    (&raw mut CONTEXTS).cast::<ucontext_t>().wrapping_add(which)
}

#[inline(always)]
fn switch(from: usize, to: usize) {
    // SAFETY: one thread at a time runs the fiber, and both contexts have stacks that are alive.
    assert_eq!(unsafe { libc::swapcontext(context(from), context(to)) }, 0);
}

/// Two threads on one cache soon get the same block, or free it twice.
#[inline(always)]
fn own_a_block(owner: usize) {
    let mut block = Box::new(owner);
    assert_eq!(*black_box(&mut *block), owner);
}

extern "C" fn run() {
    loop {
        for _ in 0..2_000_000 {
            own_a_block(FIBER);
        }
        switch(FIBER, THREAD);
    }
}

pub fn changes_threads() {
    let stack = vec![0_u8; 1 << 18].leak();
    // SAFETY: the stack is never freed.
    unsafe {
        libc::getcontext(context(FIBER));
        (*context(FIBER)).uc_stack.ss_sp = stack.as_mut_ptr().cast();
        (*context(FIBER)).uc_stack.ss_size = stack.len();
        libc::makecontext(context(FIBER), run, 0);
    }
    switch(THREAD, FIBER);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..HOPS).for_each(|_| switch(THREAD, FIBER));
            is_done.store(true, Relaxed);
        });
        while !is_done.load(Relaxed) {
            own_a_block(THREAD);
        }
    });
}
