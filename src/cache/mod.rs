//! Threads and their caches.
//!
//! ```text
//!   unused --grant--> in use --each epoch--> revoked --still so an epoch later--> reclaimed, unused
//!                        ^                      |
//!                        +-- the thread calls, and flushes it
//! ```
//!
//! Revoking is the one way to reach another thread's cache. It bounds what an active thread keeps,
//! empties the cache of one that sleeps, and applies new settings.

mod bins;
mod registry;
mod thread;

pub use bins::ThreadCache;
pub use registry::{CacheHandle, Registry, Threads};
pub use thread::{Placeholder, Thread};
