//! Tells the build scripts of the shared libraries what they all ask of the linker.

fn main() {
    let arguments = [
        // Its fork handler must be the first to be registered.
        "-z,initfirst",
        // Threads' exit hooks and glibc's symbol table point into it.
        "-z,nodelete",
        // The addresses of its exports are its own, whatever a program defines.
        "-Bsymbolic-functions",
        // Two mappings instead of four, for every `exec`.
        "-z,noseparate-code",
    ];
    println!("cargo::metadata=link_argument=-Wl,{}", arguments.join(","));
    println!("cargo::rerun-if-changed=build.rs");
}
