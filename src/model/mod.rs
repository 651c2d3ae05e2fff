//! The real heap, on a simulated kernel, checked against a simple model of what it owes a program.
//!
//! [`run_script`] reads any bytes as a sequence of calls, for the property test and the fuzzer.
//! `races` makes the same checks while shuttle interleaves threads, and `crowds` measures what
//! hundreds of threads on many cores cost. `scenes` has what takes too long a run-up for chance.
//! `invariants` counts locks and system calls.

mod blocks;
#[cfg(test)]
mod crowds;
mod input;
#[cfg(test)]
mod invariants;
mod program;
#[cfg(test)]
mod races;
#[cfg(test)]
mod scenes;
mod script;
mod worker;

pub use script::run_script;
