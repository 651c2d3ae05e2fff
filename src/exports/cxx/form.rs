//! The operators' names, and how they differ.

/// Gives another macro every operator's name and form.
#[doc(hidden)]
#[macro_export]
macro_rules! each_cxx_operator {
    ($then:path) => {
        $then! {
            new {
                _Znwm: ;
                _ZnwmRKSt9nothrow_t: NOTHROW;
                _ZnwmSt11align_val_t: ALIGNED;
                _ZnwmSt11align_val_tRKSt9nothrow_t: ALIGNED NOTHROW;
                _Znam: ARRAY;
                _ZnamRKSt9nothrow_t: ARRAY NOTHROW;
                _ZnamSt11align_val_t: ARRAY ALIGNED;
                _ZnamSt11align_val_tRKSt9nothrow_t: ARRAY ALIGNED NOTHROW;
            }
            delete {
                _ZdlPv: ;
                _ZdlPvm: SIZED;
                _ZdlPvRKSt9nothrow_t: NOTHROW;
                _ZdlPvSt11align_val_t: ALIGNED;
                _ZdlPvmSt11align_val_t: SIZED ALIGNED;
                _ZdlPvSt11align_val_tRKSt9nothrow_t: ALIGNED NOTHROW;
                _ZdaPv: ARRAY;
                _ZdaPvm: ARRAY SIZED;
                _ZdaPvRKSt9nothrow_t: ARRAY NOTHROW;
                _ZdaPvSt11align_val_t: ARRAY ALIGNED;
                _ZdaPvmSt11align_val_t: ARRAY SIZED ALIGNED;
                _ZdaPvSt11align_val_tRKSt9nothrow_t: ARRAY ALIGNED NOTHROW;
            }
        }
    };
}

/// A set of the constants below. It is a whole register, as assembly passes it on.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Form(usize);

macro_rules! list {
    (new { $($new:ident: $($of_new:ident)*;)* } delete { $($delete:ident: $($of_delete:ident)*;)* }) => {
        /// One string, as a table of them would cost every `exec` a relocation for each.
        const NAMES: &str = concat!($(stringify!($new), " ",)* $(stringify!($delete), " ",)*);
        const FORMS: [Form; Form::COUNT] = [
            $(Form::NEW$(.with(Form::$of_new))*,)*
            $(Form::DELETE$(.with(Form::$of_delete))*,)*
        ];
    };
}
each_cxx_operator!(list);

impl Form {
    pub const COUNT: usize = 20;
    /// Above every [`Form::index`].
    pub const INDICES: usize = 32;

    pub const NEW: Self = Self(0);
    pub const DELETE: Self = Self(1);
    pub const ARRAY: Self = Self(2);
    pub const ALIGNED: Self = Self(4);
    pub const NOTHROW: Self = Self(8);
    pub const SIZED: Self = Self(16);
    /// Not called by the program, but by another form.
    pub const PASSED_ON: Self = Self(32);
    /// On behalf of a `nothrow` form, which has no use for `std::bad_alloc`.
    pub const MAY_BE_NULL: Self = Self(64);

    pub const fn with(self, part: Self) -> Self {
        Self(self.0 | part.0)
    }

    pub const fn has(self, part: Self) -> bool {
        self.0 & part.0 != 0
    }

    pub const fn index(self) -> usize {
        self.0 % Self::INDICES
    }

    /// The form that the C++ library's own would call.
    pub fn plainer(self) -> Option<Self> {
        let parts = [Self::NOTHROW, Self::SIZED, Self::ARRAY];
        let part = parts.into_iter().find(|&part| self.has(part))?;
        Some(Self(self.0 & !part.0).with(Self::PASSED_ON))
    }

    /// Every form and its symbol, in the order of [`each_cxx_operator`].
    pub fn all() -> impl Iterator<Item = (Self, &'static str)> {
        FORMS.into_iter().zip(NAMES.split_ascii_whitespace())
    }
}
