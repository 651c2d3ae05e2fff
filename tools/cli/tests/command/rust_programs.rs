//! The tools on a Rust program that has kerf compiled in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::common::cases::{Cases, functions};
use crate::common::{kerf, repository, succeed};

/// As a package of its own, because in this workspace other members turn on more of kerf's features.
fn build_program(features: &str) -> PathBuf {
    let (directory, root) = (
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("on_kerf"),
        repository(),
    );
    let source = root.join("tools/cli/tests/programs/on_kerf.rs");
    let manifest = format!(
        "[workspace]\n[package]\nname = 'on_kerf'\nedition = '2024'\n\
         [[bin]]\nname = 'on_kerf'\npath = {source:?}\n\
         [dependencies]\nkerf-malloc = {{ path = {root:?}, default-features = false }}\n"
    );
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("Cargo.toml"), manifest).unwrap();
    fs::copy(root.join("Cargo.lock"), directory.join("Cargo.lock")).unwrap();
    let arguments = [
        "build",
        "--offline",
        "--target-dir=target",
        "--features",
        features,
    ];
    succeed(
        Command::new(env!("CARGO"))
            .args(arguments)
            .env("CARGO_PROFILE_DEV_DEBUG", "limited")
            .current_dir(&directory),
    );
    directory.join("target/debug/on_kerf")
}

#[test]
fn both_tools_see_the_blocks_of_the_global_allocator() {
    for features in ["", "kerf-malloc/malloc"] {
        let cases = Cases {
            folder: TempDir::new().unwrap(),
            program: build_program(features),
        };
        let outcome = cases.check(&["--show-leak-kinds=definite"], "read");
        let findings = outcome.has(23, &["use-after-free-read", "leak-definite"]);
        assert_eq!(findings[1]["bytes"], 5_000_000);
        assert!(functions(&findings[1], "allocated").contains(&"on_kerf::lose_buffer"));
        let said = succeed(
            kerf()
                .arg("profile")
                .arg(&cases.program)
                .current_dir(&cases.folder),
        )
        .stderr;
        assert!(
            said.contains("4.8 MiB") && said.contains("on_kerf::lose_buffer"),
            "{said}"
        );
    }
}
