//! The tools' own memory and tables.

pub mod private;
pub mod shadow;
