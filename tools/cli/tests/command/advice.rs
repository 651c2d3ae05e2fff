//! What `kerf check` says about its limits, and what it suggests.

use crate::common::cases::Cases;

#[test]
fn a_summary_says_what_was_not_checked() {
    let bugs = Cases::bugs();
    (bugs.check(&["--quarantine=1000"], "read_freed_late_in_a_loop"))
        .says("had no guard page")
        .says("kerf: not checked: branches on uninitialised values")
        .has(0, &[]);
    (bugs.check(&["--guard=none", "--quarantine=0"], "careless_realloc"))
        .says("raise --quarantine");
    (bugs.check(&["--log-fd=2"], "careless_realloc")).says("kerf: not checked:");
    (bugs.check(&["-q", "--track-origins=yes"], "careless_realloc"))
        .says("--track-origins has no effect");
}

#[test]
fn only_an_option_that_is_off_is_suggested() {
    let bugs = Cases::bugs();
    (bugs.check(&["--exact=0"], "write_one_past")).says("--guard all may catch");
    let outcome = bugs.check(&["--exact=0", "--guard=all"], "write_one_past");
    assert!(
        !outcome
            .says("a larger --exact may catch")
            .ended
            .stderr
            .contains("--guard all")
    );
}

#[test]
fn errors_in_the_compiler_come_with_the_option_that_skips_them() {
    let bugs = Cases::bugs();
    let script = "echo 'int x;' | cc -x c -c - -o /dev/null";
    bugs.shell(&[], script)
        .says("which --skip '/usr/*' ignores");
    bugs.shell(&["--skip", "/usr/*"], script).has(0, &[]);
}
