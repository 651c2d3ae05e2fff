//! Functions that the kernel maps into every process, resolved on first use.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::elf::Object;

pub struct VdsoFunction(AtomicPtr<()>);

impl VdsoFunction {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The address of `symbol`, or `fallback` if the vDSO lacks it.
    #[inline]
    pub fn resolve(&self, symbol: &str, fallback: *mut ()) -> *mut () {
        if self.0.load(Relaxed).is_null() {
            self.look_up(symbol, fallback);
        }
        self.0.load(Relaxed)
    }

    #[cold]
    fn look_up(&self, symbol: &str, fallback: *mut ()) {
        let address = Object::vdso().and_then(|vdso| vdso.symbols()?.address(symbol));
        let function = address.map_or(fallback, ptr::with_exposed_provenance_mut);
        self.0.store(function, Relaxed);
    }
}
