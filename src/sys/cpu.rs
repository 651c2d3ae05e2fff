//! The processor, without the system calls that sandboxes forbid: `getcpu` and `membarrier`.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::vdso::VdsoFunction;
use super::{clib, tls};

type GetCpu = unsafe extern "C" fn(&mut u32, *mut u32, *mut ());

/// How many indices threads are hashed to where the CPU cannot be read.
const HASHED_INDEX_COUNT: u64 = 16;

extern "C" fn get_cpu_without_vdso(cpu: &mut u32, _node: *mut u32, _cache: *mut ()) {
    let hash = (tls::thread_pointer() as u64).wrapping_mul(super::GOLDEN_RATIO);
    *cpu =
        clib::get_rseq_cpu().unwrap_or((hash >> (u64::BITS - HASHED_INDEX_COUNT.ilog2())) as u32);
}

/// The index of the CPU that this thread last ran on. It is only a hint.
pub fn get_cpu_index() -> usize {
    #[cfg(any(test, fuzzing))]
    if let Some(thread) = super::simulated::this_thread() {
        return thread - 1;
    }
    static GET_CPU: VdsoFunction = VdsoFunction::new();
    let function = GET_CPU.resolve("__vdso_getcpu", get_cpu_without_vdso as *mut ());
    let mut cpu = 0;
    // SAFETY: the function has this type, and accepts null for the node and the cache.
    unsafe {
        let get_cpu: GetCpu = std::mem::transmute(function);
        get_cpu(&mut cpu, std::ptr::null_mut(), std::ptr::null_mut());
    }
    cpu as usize
}

/// Spins until the stores that other threads executed before the call are visible.
///
/// This assumes that a running processor drains its store buffer within `FENCE_COUNT` fences of
/// another, which take tens of microseconds. A thread that is not running was fenced by its
/// context switch. The wait counts instructions, so a clock that jumps cannot shorten it.
pub fn wait_for_pending_stores() {
    const FENCE_COUNT: usize = if cfg!(any(test, fuzzing)) { 1 } else { 2048 };
    for _ in 0..FENCE_COUNT {
        fence(SeqCst);
        std::hint::spin_loop();
    }
}
