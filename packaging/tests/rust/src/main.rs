//! Tells who serves each language from where its blocks lie: glibc's come from the `brk` heap.

#[global_allocator]
static ALLOCATOR: kerf::Kerf = kerf::Kerf;

unsafe extern "C" {
    safe fn malloc(size: usize) -> usize;
    safe fn sbrk(increment: isize) -> usize;
}

fn main() {
    let blocks = [Box::into_raw(Box::new([1_u8; 100])).addr(), malloc(100)];
    let brk_heap = sbrk(0) - (1 << 20)..sbrk(0);
    let [rust, c] = blocks.map(|at| if brk_heap.contains(&at) { "glibc" } else { "kerf" });
    println!("Rust uses {rust}, and C uses {c}");
}
