//! Messages on standard error, built on the stack.

use std::fmt::{self, Write};

/// One line of output, written whole when dropped. Text past its capacity is cut.
pub struct Line {
    text: [u8; Self::CAPACITY + 1],
    len: usize,
}

impl Line {
    const CAPACITY: usize = 255;

    pub fn new() -> Self {
        Self {
            text: [b'\n'; Self::CAPACITY + 1],
            len: 0,
        }
    }

    /// Writes `message` and a newline.
    #[inline(never)]
    pub fn print(message: fmt::Arguments) {
        _ = Self::new().write_fmt(message);
    }

    /// Appends bytes that need not be text. Control characters become `?`, so it stays one line.
    pub fn push(&mut self, bytes: &[u8]) {
        for (place, &byte) in self
            .text
            .iter_mut()
            .take(Self::CAPACITY)
            .skip(self.len)
            .zip(bytes)
        {
            *place = if byte.is_ascii_control() { b'?' } else { byte };
            self.len += 1;
        }
    }
}

impl Default for Line {
    fn default() -> Self {
        Self::new()
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text.as_bytes());
        Ok(())
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let (stderr, text) = (
            libc::STDERR_FILENO as usize,
            self.text.as_ptr().expose_provenance(),
        );
        // SAFETY: `len` is at most `CAPACITY`, and the byte after the text is still a newline.
        _ = unsafe { super::syscall(libc::SYS_write, [stderr, text, self.len + 1, 0, 0, 0]) };
    }
}

/// Prints `kerf: message` and aborts the process.
#[cold]
#[inline(never)]
pub fn fatal(message: fmt::Arguments) -> ! {
    Line::print(format_args!("kerf: {message}"));
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}
