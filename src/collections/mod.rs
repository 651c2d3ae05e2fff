//! Containers that keep their links inside their members, and so never allocate.

mod bins;
mod list;

pub use bins::Bins;
pub use list::{HasLinks, Linked, Links, List};
