//! How libkerf_inspect.so is linked.

fn main() {
    let common = std::env::var("DEP_KERF_LINK_ARGUMENT").expect("kerf-malloc's build.rs sets it");
    println!("cargo::rustc-link-arg={common},-soname,libkerf_inspect.so");
    // What is kept of std has thread-local variables: see kerf-malloc's `sys::tls`.
    println!("cargo::rustc-link-arg=-Wl,--wrap=__tls_get_addr");
    println!("cargo::rerun-if-changed=build.rs");
}
