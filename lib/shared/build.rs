//! How libkerf.so.0 is linked.

fn main() {
    let common = std::env::var("DEP_KERF_LINK_ARGUMENT").expect("kerf-malloc's build.rs sets it");
    println!("cargo::rustc-link-arg={common},-soname,libkerf.so.0");
    // GNU ld drops std's unreachable panic handler, which is two thirds of the file.
    println!("cargo::rustc-link-arg=-fuse-ld=bfd");
    println!("cargo::rerun-if-changed=build.rs");
}
