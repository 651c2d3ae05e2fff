//! Builds both libraries for embedding, when the binary will be installed without them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rustc-check-cfg=cfg(embedded)");
    println!("cargo::rerun-if-changed=build.rs");
    if !cfg!(feature = "embed") || variable("PROFILE") != "release" {
        return;
    }
    let workspace = Path::new("../..");
    if !workspace.join("lib/shared/Cargo.toml").exists() {
        println!("cargo::warning=kerf's libraries are not in this package: set KERF_LIBRARY_DIR");
        return;
    }
    for input in [
        "src",
        "lib",
        "tools/inspect",
        "tools/records",
        "build.rs",
        "Cargo.toml",
    ] {
        println!(
            "cargo::rerun-if-changed={}",
            workspace.join(input).display()
        );
    }
    build_library(workspace, "kerf-shared", "libkerf.so");
    build_library(workspace, "kerf-inspect", "libkerf_inspect.so");
    println!("cargo::rustc-cfg=embedded");
}

/// As the Makefile does. All that makes a library what it is lies in its package.
fn build_library(workspace: &Path, package: &str, name: &str) {
    let (target, out) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    // The outer build holds the lock on its own target directory.
    let scratch = out.join("target");
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--lib", "--release", "--crate-type", "cdylib"])
        .args(["--package", package, "--target", &target, "--target-dir"])
        .arg(&scratch)
        .current_dir(workspace)
        .status()
        .expect("cargo runs");
    assert!(status.success(), "{name} did not build");
    let built = scratch.join(target).join("release").join(name);
    fs::copy(built, out.join(name)).expect("cargo left the library in its target directory");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
