//! The conservative marker that the leak scan and the collector share.
//!
//! [`world`] stops the other threads, [`roots`] says where a program can keep pointers outside the
//! heap, and a [`Graph`] follows them from block to block. What a mark means is up to the caller.

mod graph;
pub mod pages;
pub mod roots;
pub mod stacks;
pub mod waits;
pub mod world;

pub use graph::{Bounds, Graph, Tracer};
