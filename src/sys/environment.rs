//! The process's initial environment, as the loader hands it to constructors.

use std::ffi::{CStr, c_char};

/// Stands in for `getenv`, which does not work yet when kerf's constructor runs.
#[derive(Clone, Copy)]
pub struct Environment(*const *const c_char);

impl Environment {
    /// A setuid or setgid program gets an empty environment: its caller is not to be trusted.
    ///
    /// # Safety
    /// `entries` is null or a null-terminated array of C strings that are never freed.
    pub unsafe fn new(entries: *const *const c_char) -> Self {
        // SAFETY: `getauxval` has no preconditions.
        let secure = super::errno::preserve(|| unsafe { libc::getauxval(libc::AT_SECURE) }) != 0;
        Self(if secure { std::ptr::null() } else { entries })
    }

    /// The environment now. In a `dynamic` program glibc may not have been told of it yet, and it is
    /// found where the kernel put it.
    pub fn current(dynamic: bool) -> Self {
        unsafe extern "C" {
            static environ: *const *const c_char;
        }
        // SAFETY: the strings are read at once or are the kernel's.
        unsafe {
            Self::new(if environ.is_null() && dynamic {
                super::clib::initial_environment()
            } else {
                environ
            })
        }
    }

    /// Every variable's name and value.
    pub fn variables(self) -> impl Iterator<Item = (&'static [u8], &'static [u8])> {
        let entries = (0..).map_while(move |index| {
            // SAFETY: by `new`'s contract, and `map_while` stops at the terminator.
            unsafe {
                let entry = *self.0.as_ref().map(|_| self.0.add(index))?;
                (!entry.is_null()).then(|| CStr::from_ptr(entry).to_bytes())
            }
        });
        entries.filter_map(Self::split_assignment)
    }

    pub fn get(self, name: &[u8]) -> Option<&'static [u8]> {
        self.variables()
            .find_map(|(found, value)| (found == name).then_some(value))
    }

    /// Splits `name=value`.
    pub fn split_assignment(text: &[u8]) -> Option<(&[u8], &[u8])> {
        let mut parts = text.splitn(2, |&byte| byte == b'=');
        parts.next().zip(parts.next())
    }
}
