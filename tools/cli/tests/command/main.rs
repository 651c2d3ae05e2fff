//! The command, as users run it. The tests are one program, which is much quicker to build than many.

mod advice;
mod annotations;
mod calls;
mod check;
mod collect;
mod common;
mod compare;
mod crashes;
mod fit;
mod in_ci;
mod profile;
mod profile_formats;
mod profile_names;
mod profile_page;
mod profile_services;
mod run;
mod rust_programs;
mod sizes;
mod snapshot;
mod stats;
mod stop;
mod suppressions;
mod textbook;
mod toolbox;
mod valgrind_command_line;
mod verdicts;
