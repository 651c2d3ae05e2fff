//! `include/kerf.h` is committed, so that building kerf needs no generator.

use std::path::{Path, PathBuf};

/// A copy of the body of the macro in one of `src/exports`' files: cbindgen expands none.
fn items_of(root: &Path, file: &str) -> PathBuf {
    let text = std::fs::read_to_string(root.join("src/exports").join(file)).unwrap();
    let (_, body) = text.split_once("() => {").unwrap();
    let (body, _) = body.rsplit_once("};").unwrap();
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
    std::fs::write(&copy, body.replace("$crate", "crate")).unwrap();
    copy
}

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let header = root.join("include/kerf.h");
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let mut generated = Vec::new();
    builder
        .with_src(items_of(root, "kerf.rs"))
        .with_src(items_of(root, "toolbox.rs"))
        .with_trailer(include_str!("../src/exports/inline.h"))
        .generate()
        .unwrap()
        .write(&mut generated);
    if std::env::var_os("BLESS").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(
        std::fs::read(header).unwrap() == generated,
        "include/kerf.h is stale: run `make header`"
    );
}
