//! Every tuning decision, as safe code with no side effects on the heap, and a counter for each.
//!
//! [`tuning`] has all the constants.

mod cache_sizing;
mod call_site;
mod counters;
mod density;
mod dirty_limit;
pub mod resizing;
pub mod tuning;
mod work;

pub use cache_sizing::{BinStats, Miss, get_batch_size, get_cache_budget};
pub use call_site::Site;
pub use counters::{Counter, Counters};
pub use density::DensityPredictor;
pub use dirty_limit::{DirtyLimit, Retention, Usage};
pub use work::{Epoch, PurgeCause, WorkBudget, get_epoch_ms};
