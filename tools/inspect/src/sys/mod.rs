//! The kernel, the C library and the processor: all of it may be used inside `malloc`.

pub mod advice;
pub mod cpu;
mod descriptor;
mod interpose;
mod lock;
pub mod maps;
pub mod proc;
pub mod residency;
mod signals;
pub mod stepping;
pub mod variadic;

pub use descriptor::Descriptor;
pub use interpose::Next;
pub(crate) use interpose::interpose;
pub use kerf::tool::sys::*;
pub use lock::{Freeze, Mutex, MutexGuard};
pub use maps::own_code;
pub use signals::*;
