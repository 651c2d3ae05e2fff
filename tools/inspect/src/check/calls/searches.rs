//! The functions that only read memory and strings.
//!
//! How far most of them read depends on what they find, so they are checked afterwards.

use std::ffi::{c_char, c_int, c_long};

use libc::wchar_t;

use super::call::{ANY, Bytes, Call, Character, Text, Wide};
use crate::sys::interpose;

impl Call {
    #[inline(always)]
    unsafe fn has_measured<T: Character>(self, text: *const T, limit: usize) -> usize {
        // SAFETY: the program has read as much.
        let len = unsafe { T::length(text, limit) };
        self.has_read(text, limit.min(len + 1));
        len
    }

    /// For a search of a string that stopped at `found`, or at the end if that is null.
    #[inline(always)]
    unsafe fn has_searched<T: Character>(self, text: *const T, found: *mut T) -> *mut T {
        match found.is_null() {
            // SAFETY: as above.
            true => _ = unsafe { self.has_measured(text, ANY) },
            false => self.has_read(text, distance(text, found) + 1),
        }
        found
    }

    #[inline(always)]
    fn has_scanned<T>(self, start: *const T, count: usize, found: *mut T) -> *mut T {
        self.has_read(
            start,
            if found.is_null() {
                count
            } else {
                distance(start, found) + 1
            },
        );
        found
    }

    /// Both strings have been read up to their first difference under `fold`.
    #[inline(always)]
    unsafe fn has_compared<T: Character>(
        self,
        [left, right]: [*mut T; 2],
        limit: usize,
        order: c_int,
        fold: impl Fn(T) -> T,
    ) -> c_int {
        // SAFETY: as above.
        let same = unsafe {
            let differs = |&at: &usize| {
                *left.add(at) == T::default() || fold(*left.add(at)) != fold(*right.add(at))
            };
            match order {
                0 => T::length(left, limit),
                _ => (0..limit).find(differs).unwrap_or(limit),
            }
        };
        self.has_read(left, limit.min(same + 1));
        self.has_read(right, limit.min(same + 1));
        order
    }

    /// These may read all that they are given, wherever the first difference is.
    #[inline(always)]
    fn compares<T>(self, left: *const T, right: *const T, count: usize) {
        self.reads(left, count);
        self.reads(right, count);
    }

    #[inline(always)]
    unsafe fn compare_bytes(
        self,
        left: Bytes,
        right: Bytes,
        len: usize,
        original: Comparison,
    ) -> c_int {
        self.compares(left, right, len);
        // SAFETY: the program was about to read as much.
        unsafe {
            if is_slow_to_compare(left, right, len) {
                let difference =
                    |at| c_int::from(left.add(at).read_volatile()) - c_int::from(*right.add(at));
                return (0..len)
                    .map(difference)
                    .find(|&found| found != 0)
                    .unwrap_or(0);
            }
            original(left, right, len)
        }
    }
}

/// glibc's `memcmp` loads a whole vector under a mask, which takes hundreds of cycles next to a guard.
#[inline(always)]
pub fn is_slow_to_compare(left: Bytes, right: Bytes, len: usize) -> bool {
    const VECTOR: usize = 32;
    let is_near_end = |bytes: Bytes| bytes.addr() % 4096 > 4096 - VECTOR;
    (len < VECTOR) & (is_near_end(left) | is_near_end(right))
}

/// The C library's `memcmp`, for memory that has shade.
///
/// # Safety
/// Both ranges can be read.
#[inline(always)]
pub unsafe fn unchecked_are_equal(left: usize, right: usize, len: usize) -> bool {
    // SAFETY: the caller's contract is passed on.
    unsafe { memcmp::original()(left as Bytes, right as Bytes, len) == 0 }
}

type Comparison = unsafe extern "C" fn(Bytes, Bytes, usize) -> c_int;

#[inline(always)]
fn distance<T>(start: *const T, found: *const T) -> usize {
    (found.addr() - start.addr()) / size_of::<T>()
}

fn exact<T>(character: T) -> T {
    character
}

fn lowercase(character: c_char) -> c_char {
    c_char::from_ne_bytes([character.to_ne_bytes()[0].to_ascii_lowercase()])
}

interpose! {
    original;

    fn strlen(text: Text) -> usize {
        let len = original(text);
        Call("strlen").has_read(text, len + 1);
        len
    }

    fn wcslen(text: Wide) -> usize {
        let len = original(text);
        Call("wcslen").has_read(text, len + 1);
        len
    }

    fn strnlen(text: Text, limit: usize) -> usize {
        let len = original(text, limit);
        Call("strnlen").has_read(text, limit.min(len + 1));
        len
    }

    fn memcmp(left: Bytes, right: Bytes, len: usize) -> c_int {
        Call("memcmp").compare_bytes(left, right, len, original)
    }

    fn bcmp(left: Bytes, right: Bytes, len: usize) -> c_int {
        Call("bcmp").compare_bytes(left, right, len, original)
    }

    fn wmemcmp(left: Wide, right: Wide, len: usize) -> c_int {
        Call("wmemcmp").compares(left, right, len);
        original(left, right, len)
    }

    fn strcmp(left: Text, right: Text) -> c_int {
        Call("strcmp").has_compared([left, right], ANY, original(left, right), exact)
    }

    fn strncmp(left: Text, right: Text, limit: usize) -> c_int {
        Call("strncmp").has_compared([left, right], limit, original(left, right, limit), exact)
    }

    fn strcasecmp(left: Text, right: Text) -> c_int {
        Call("strcasecmp").has_compared([left, right], ANY, original(left, right), lowercase)
    }

    fn strncasecmp(left: Text, right: Text, limit: usize) -> c_int {
        let order = original(left, right, limit);
        Call("strncasecmp").has_compared([left, right], limit, order, lowercase)
    }

    fn strcoll(left: Text, right: Text) -> c_int {
        Call("strcoll").has_compared([left, right], ANY, original(left, right), exact)
    }

    fn wcscmp(left: Wide, right: Wide) -> c_int {
        Call("wcscmp").has_compared([left, right], ANY, original(left, right), exact)
    }

    fn wcsncmp(left: Wide, right: Wide, limit: usize) -> c_int {
        Call("wcsncmp").has_compared([left, right], limit.min(ANY), original(left, right, limit), exact)
    }

    fn memchr(bytes: Bytes, byte: c_int, len: usize) -> Bytes {
        Call("memchr").has_scanned(bytes, len, original(bytes, byte, len))
    }

    fn wmemchr(text: Wide, character: wchar_t, len: usize) -> Wide {
        Call("wmemchr").has_scanned(text, len, original(text, character, len))
    }

    fn memrchr(bytes: Bytes, byte: c_int, len: usize) -> Bytes {
        Call("memrchr").reads(bytes, len);
        original(bytes, byte, len)
    }

    fn memmem(bytes: Bytes, len: usize, part: Bytes, part_len: usize) -> Bytes {
        Call("memmem").reads(bytes, len);
        Call("memmem").reads(part, part_len);
        original(bytes, len, part, part_len)
    }

    fn strchr(text: Text, character: c_int) -> Text {
        Call("strchr").has_searched(text, original(text, character))
    }

    fn strchrnul(text: Text, character: c_int) -> Text {
        Call("strchrnul").has_searched(text, original(text, character))
    }

    fn wcschr(text: Wide, character: wchar_t) -> Wide {
        Call("wcschr").has_searched(text, original(text, character))
    }

    fn strrchr(text: Text, character: c_int) -> Text {
        let found = original(text, character);
        Call("strrchr").has_measured(text, ANY);
        found
    }

    fn strstr(text: Text, part: Text) -> Text {
        let found = original(text, part);
        Call("strstr").has_measured(part, ANY);
        Call("strstr").has_searched(text, found)
    }

    fn strcasestr(text: Text, part: Text) -> Text {
        let found = original(text, part);
        Call("strcasestr").has_measured(part, ANY);
        Call("strcasestr").has_searched(text, found)
    }

    fn strpbrk(text: Text, set: Text) -> Text {
        let found = original(text, set);
        Call("strpbrk").has_measured(set, ANY);
        Call("strpbrk").has_searched(text, found)
    }

    fn strspn(text: Text, set: Text) -> usize {
        let len = original(text, set);
        Call("strspn").has_measured(set, ANY);
        Call("strspn").has_read(text, len + 1);
        len
    }

    fn strcspn(text: Text, set: Text) -> usize {
        let len = original(text, set);
        Call("strcspn").has_measured(set, ANY);
        Call("strcspn").has_read(text, len + 1);
        len
    }

    fn strdup(text: Text) -> Text {
        Call("strdup").will_read_string(text, ANY);
        original(text)
    }

    fn strndup(text: Text, limit: usize) -> Text {
        Call("strndup").will_read_string(text, limit);
        original(text, limit)
    }

    /// A number need not end its string, so only its start is known to be read.
    fn atoi(text: Text) -> c_int {
        Call("atoi").reads(text, 1);
        original(text)
    }

    fn strtol(text: Text, end: *mut Text, base: c_int) -> c_long {
        Call("strtol").reads(text, 1);
        original(text, end, base)
    }

    fn strtoul(text: Text, end: *mut Text, base: c_int) -> usize {
        Call("strtoul").reads(text, 1);
        original(text, end, base)
    }

    fn strtod(text: Text, end: *mut Text) -> f64 {
        Call("strtod").reads(text, 1);
        original(text, end)
    }
}
