//! A plugin with far more thread-local data than the loader has static room for.

use std::cell::RefCell;
use std::hint::black_box;

#[global_allocator]
static ALLOCATOR: kerf::Kerf = kerf::Kerf;

thread_local!(static COUNTS: RefCell<[u8; 1 << 16]> = const { RefCell::new([0; _]) });

/// Counts this thread's calls, and passes a number through the allocation to show that it survives.
#[unsafe(no_mangle)]
pub extern "C" fn plugin_count(weight: f64) -> f64 {
    let doubled = black_box(weight) * 2.0;
    let mut copy = black_box(Box::new(0));
    COUNTS.with_borrow_mut(|counts| {
        counts[black_box(9)] += 1;
        *copy = counts[9];
    });
    assert!(kerf::stats().live > 0);
    doubled * f64::from(*copy)
}
