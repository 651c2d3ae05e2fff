//! A program whose global allocator is kerf's, with a leak and a read after free.

use std::hint::black_box;

#[global_allocator]
static ALLOCATOR: kerf::Kerf = kerf::Kerf;

#[inline(never)]
fn lose_buffer() {
    std::mem::forget(black_box(vec![1_u8; 5_000_000]));
}

fn main() {
    std::thread::spawn(lose_buffer).join().unwrap();
    if std::env::args().len() > 1 {
        let freed = black_box(black_box(vec![7_u64; 4]).as_ptr());
        // SAFETY: none. This is the bug to be found.
        black_box(unsafe { freed.read_volatile() });
    }
}
