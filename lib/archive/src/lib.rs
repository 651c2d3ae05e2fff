//! What `scripts/archive.sh` makes `libkerf.a` from.

kerf::export_cxx_operators!(kerf::Kerf);

// The program's own constructors would come after those of every shared library.
#[cfg(target_env = "gnu")]
ctor::declarative::ctor! {
    #[ctor(unsafe, naked, link_section = ".preinit_array")]
    fn at_load() {
        // SAFETY: only an executable can have this section.
        unsafe { kerf::tool::start_for_good() };
    }
}

// musl runs no such section. Priorities up to 100 are earlier than any that a program may use.
#[cfg(target_env = "musl")]
ctor::declarative::ctor! {
    #[ctor(unsafe, naked, link_section = ".init_array.00100")]
    fn at_load() {
        // SAFETY: musl unloads nothing.
        unsafe { kerf::tool::start_for_good() };
    }
}
