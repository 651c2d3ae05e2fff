//! `libkerf.so`.

kerf::export_as_shared_library!(std::convert::identity);
kerf::export_cxx_operators!(kerf::Kerf);
kerf::load_on_old_glibc!();

ctor::declarative::ctor! {
    #[ctor(unsafe, naked, link_section = ".init_array.00101")]
    fn at_load() {
        // SAFETY: the library is linked never to be unloaded.
        unsafe { kerf::tool::start_for_good() };
    }
}
