//! The examples in docs/toolbox.md, and what `kerf check` sees in pools and counted blocks.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::*;
use tempfile::tempdir;

fn link_with_kerf(folder: &Path, source: &Path) -> PathBuf {
    let (include, build) = (repository().join("include"), build_folder());
    let flags = [
        format!("-I{}", include.display()),
        format!("-L{}", build.display()),
        format!("-Wl,-rpath,{}", build.display()),
        "-lkerf".into(),
    ];
    compile(
        folder,
        source.to_str().unwrap(),
        &flags.each_ref().map(String::as_str),
    )
}

/// The sizes in an example's output, which depend on the machine, and the other words.
fn sizes_and_words(output: &str) -> (Vec<f64>, Vec<&str>) {
    let words: Vec<_> = output.split_whitespace().collect();
    let (mut sizes, mut others) = (Vec::new(), Vec::new());
    for (index, word) in words.iter().enumerate() {
        match words.get(index + 1) {
            Some(&"MiB") => sizes.push(word.parse().unwrap()),
            _ => others.push(*word),
        }
    }
    (sizes, others)
}

#[test]
fn the_examples_print_what_the_page_says() {
    let folder = tempdir().unwrap();
    let examples = examples(folder.path(), "toolbox.md");
    assert_eq!(examples.len(), 6);
    for (source, expected) in examples {
        let program = link_with_kerf(folder.path(), &source);
        let printed = succeed(&mut Command::new(&program)).stdout;
        let (sizes, words) = sizes_and_words(&printed);
        assert_eq!(words, sizes_and_words(&expected).1);
        if let [live, _, relocated] = sizes[..] {
            assert!(relocated <= 1.3 * live, "{printed}");
        }
    }
}

#[test]
fn the_checker_sees_into_pools_and_counted_blocks() {
    let folder = tempdir().unwrap();
    let program = link_with_kerf(folder.path(), Path::new("toolbox.c"));
    let cases = [
        ("none", Some(0), "possibly lost    0 bytes in 0 blocks"),
        (
            "overflow",
            Some(23),
            "write at offset 21 of the 21-byte block",
        ),
        (
            "after-reset",
            Some(23),
            "write at offset 0 of the freed 21-byte block",
        ),
        ("cycle", Some(23), "leak-definite: 40 bytes in 1 block"),
    ];
    let double_free = (
        "fixed",
        ("double-free", None, "double free, or invalid pointer"),
    );
    let of_both = ["any", "fixed"].map(|pool| cases.map(|case| (pool, case)));
    for (pool, (error, code, report)) in of_both.into_iter().flatten().chain([double_free]) {
        let ended = run(kerf().arg("check").arg(&program).args([pool, error]));
        assert_eq!(ended.status.code(), code, "{pool} {error}: {ended:#?}");
        assert!(ended.stderr.contains(report), "{pool} {error}: {ended:#?}");
    }
}
