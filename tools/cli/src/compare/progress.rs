//! The progress message on standard error.

use std::io::{self, IsTerminal};

/// One line on a terminal, rewritten for each run; elsewhere, a line for each tenth of the rounds.
pub struct Progress {
    rounds: u32,
    shown: Option<u32>,
    on_terminal: bool,
}

impl Progress {
    const ERASE_LINE: &str = "\r\x1b[K";

    pub fn new(rounds: u32) -> Self {
        Self {
            rounds,
            shown: None,
            on_terminal: io::stderr().is_terminal(),
        }
    }

    pub fn show(&mut self, round: u32, allocator: &str) {
        let stage = match round {
            0 => "warming up".to_owned(),
            _ => format!("round {round} of {}", self.rounds),
        };
        let tenth = Some((round * 10).div_ceil(self.rounds));
        if self.on_terminal {
            eprint!("{}kerf: {stage}: {allocator}", Self::ERASE_LINE);
        } else if self.shown != tenth {
            eprintln!("kerf: {stage}");
        }
        self.shown = tenth;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_terminal {
            eprint!("{}", Self::ERASE_LINE);
        }
    }
}
