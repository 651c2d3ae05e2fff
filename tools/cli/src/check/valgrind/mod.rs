//! Standing in for Valgrind's Memcheck: its flags, and the text and XML that other programs read.

mod error;
pub mod flags;
mod ignored;
pub mod invocation;
pub mod log;
pub mod xml;
