//! A heap's settings, from the environment and from `mallopt`. Any thread may change one at any
//! time, and nothing here allocates.

use std::fmt::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::{Environment, Line, clib, page_size};

/// Stored relative to its default, so that a heap with default settings is all zeros.
pub struct Setting<const DEFAULT: usize>(AtomicUsize);

impl<const DEFAULT: usize> Setting<DEFAULT> {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    #[inline]
    pub fn get(&self) -> usize {
        self.0.load(Relaxed) ^ DEFAULT
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.get() != 0
    }

    pub fn set(&self, value: usize) {
        self.0.store(value ^ DEFAULT, Relaxed);
    }
}

const USUAL_PURGE_DELAY_MS: usize = 600;
/// Stands for a trim threshold that nobody has chosen.
const UNSET: usize = usize::MAX - 1;

pub struct Options {
    pub huge_pages: Setting<1>,
    pub purge_delay_ms: Setting<USUAL_PURGE_DELAY_MS>,
    pub stats_at_exit: Setting<0>,
    pub background_thread: Setting<0>,
    /// Rises by glibc's rule while `threshold_moves`.
    pub mmap_threshold: Setting<{ 128 << 10 }>,
    pub threshold_moves: Setting<1>,
    pub mmap_max: Setting<65536>,
    pub top_pad: Setting<0>,
    pub perturb: Setting<0>,
    pub arena_max: Setting<0>,
    pub tcache_count: Setting<7>,
    trim_threshold: Setting<UNSET>,
}

/// glibc's variables and tunables, with the `mallopt` parameter that each stands for.
const GLIBC_SETTINGS: [(&[u8], &[u8], i32); 6] = [
    (
        b"MALLOC_TRIM_THRESHOLD_",
        b"trim_threshold",
        clib::M_TRIM_THRESHOLD,
    ),
    (b"MALLOC_TOP_PAD_", b"top_pad", clib::M_TOP_PAD),
    (
        b"MALLOC_MMAP_THRESHOLD_",
        b"mmap_threshold",
        clib::M_MMAP_THRESHOLD,
    ),
    (b"MALLOC_MMAP_MAX_", b"mmap_max", clib::M_MMAP_MAX),
    (b"MALLOC_PERTURB_", b"perturb", clib::M_PERTURB),
    (b"MALLOC_ARENA_MAX", b"arena_max", clib::M_ARENA_MAX),
];

const LONGEST_PURGE_DELAY_MS: usize = 24 * 60 * 60 * 1000;

impl Options {
    pub const fn new() -> Self {
        Self {
            huge_pages: Setting::new(),
            purge_delay_ms: Setting::new(),
            stats_at_exit: Setting::new(),
            background_thread: Setting::new(),
            mmap_threshold: Setting::new(),
            threshold_moves: Setting::new(),
            mmap_max: Setting::new(),
            top_pad: Setting::new(),
            perturb: Setting::new(),
            arena_max: Setting::new(),
            tcache_count: Setting::new(),
            trim_threshold: Setting::new(),
        }
    }

    /// How much idle memory the program has asked to keep, if it has.
    pub fn trim_threshold(&self) -> Option<usize> {
        Some(self.trim_threshold.get()).filter(|&bytes| bytes != UNSET)
    }

    pub fn has_long_purge_delay(&self) -> bool {
        self.purge_delay_ms.get() > USUAL_PURGE_DELAY_MS
    }

    /// Whether thread caches may hold blocks of this size. Perturbing has to see every call.
    pub fn allows_caching(&self, block_size: usize) -> bool {
        self.tcache_count.is_on() && !self.perturb.is_on() && !self.reaches_threshold(block_size)
    }

    /// Whether `chunk_size` is at least the mmap threshold, and at least a page.
    #[inline]
    pub fn reaches_threshold(&self, chunk_size: usize) -> bool {
        chunk_size >= self.mmap_threshold.get() && chunk_size >= page_size()
    }

    /// Sets a `mallopt` parameter. Those with no meaning here are ignored.
    pub fn set(&self, parameter: i32, value: usize) {
        match parameter {
            clib::M_TRIM_THRESHOLD => self.trim_threshold.set(value.min(isize::MAX as usize)),
            clib::M_TOP_PAD => self.top_pad.set(value),
            clib::M_MMAP_THRESHOLD => self.mmap_threshold.set(value),
            clib::M_MMAP_MAX => self.mmap_max.set(value),
            clib::M_PERTURB => return self.perturb.set(value),
            clib::M_ARENA_MAX => return self.arena_max.set(value),
            _ => return,
        }
        self.threshold_moves.set(0);
    }

    pub fn read(&self, environment: Environment) {
        let mut tunables = None;
        for (name, text) in environment.variables() {
            let number = |most| number_or_warning(name, text, most);
            _ = match name {
                b"KERF_HUGE_PAGES" => number(1).map(|on| self.huge_pages.set(on)),
                b"KERF_STATS" => number(1).map(|on| self.stats_at_exit.set(on)),
                b"KERF_BACKGROUND_THREAD" => number(1).map(|on| self.background_thread.set(on)),
                b"KERF_PURGE_DELAY_MS" => {
                    number(LONGEST_PURGE_DELAY_MS).map(|delay| self.purge_delay_ms.set(delay))
                }
                b"GLIBC_TUNABLES" => tunables.replace(text).map(drop),
                _ => (GLIBC_SETTINGS.iter().find(|setting| setting.0 == name))
                    .and_then(|setting| number(usize::MAX).map(|value| self.set(setting.2, value))),
            };
        }
        // As in glibc, a tunable wins over its variable.
        let tunables = tunables.unwrap_or_default().split(|&byte| byte == b':');
        for (name, text) in tunables.filter_map(Environment::split_assignment) {
            self.set_tunable(name, text);
        }
    }

    fn set_tunable(&self, name: &[u8], text: &[u8]) -> Option<()> {
        let number = || number_or_warning(name, text, usize::MAX);
        match name.strip_prefix(b"glibc.malloc.")? {
            b"tcache_count" => self.tcache_count.set(number()?),
            short => self.set(
                GLIBC_SETTINGS.iter().find(|setting| setting.1 == short)?.2,
                number()?,
            ),
        }
        Some(())
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// An empty value counts as unset.
#[inline(never)]
fn number_or_warning(name: &[u8], text: &[u8], most: usize) -> Option<usize> {
    let number = parse(text.trim_ascii()).filter(|&number| number <= most);
    if number.is_none() && !text.is_empty() {
        let mut line = Line::new();
        for part in [
            b"kerf: ignoring ",
            name,
            b"=",
            text.get(..80).unwrap_or(text),
        ] {
            line.push(part);
        }
        _ = match most {
            1 => line.write_str(": expected 0 or 1"),
            usize::MAX => line.write_str(": expected a whole number"),
            _ => write!(line, ": expected a whole number from 0 to {most}"),
        };
    }
    number
}

/// Reads an integer as C writes one. Negative ones wrap, as glibc's do: -1 means no limit.
fn parse(text: &[u8]) -> Option<usize> {
    let number = |digits, radix| usize::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
    match text {
        [b'-', digits @ ..] => number(digits, 10).map(usize::wrapping_neg),
        [b'0', b'x' | b'X', digits @ ..] => number(digits, 16),
        [b'0', ..] => number(text, 8),
        _ => number(text, 10),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_as_in_c() {
        let read = [
            "0",
            "010",
            "0x10",
            "131072",
            "-1",
            "",
            "1k",
            "99999999999999999999",
        ]
        .map(|text| parse(text.as_bytes()));
        assert_eq!(
            read,
            [
                Some(0),
                Some(8),
                Some(16),
                Some(131072),
                Some(!0),
                None,
                None,
                None
            ]
        );
    }

    #[test]
    fn a_tunable_wins_over_its_variable_and_fixes_the_threshold() {
        let tunables = c"GLIBC_TUNABLES=glibc.cpu.x=y:glibc.malloc.mmap_threshold=0x10000";
        let entries = [
            tunables.as_ptr(),
            c"MALLOC_MMAP_THRESHOLD_=5".as_ptr(),
            std::ptr::null(),
        ];
        let options = Options::new();
        // SAFETY: the array ends with null and its strings are static.
        options.read(unsafe { Environment::new(entries.as_ptr()) });
        assert_eq!(options.mmap_threshold.get(), 65536);
        assert!(!options.threshold_moves.is_on());
    }
}
