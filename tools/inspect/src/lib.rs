//! `libkerf_inspect.so`: kerf's heap with the tools on top.
//!
//! A tool is an allocator that wraps the heap. `KERF_TOOL` names the one that serves a process.
//!
//! A module imports only from those before it: `sys`, `memory`, `process`, `stack`, `records`,
//! `mark`, `check` or `collect` or `fit` or `profile`, `exports`.

// Unit tests export no allocator.
#![cfg_attr(test, allow(dead_code))]

mod check;
mod collect;
mod exports;
mod fit;
mod mark;
mod memory;
mod process;
mod profile;
mod records;
mod stack;
mod sys;
