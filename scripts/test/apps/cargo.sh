# shellcheck shell=bash source=../app.sh
# A Cargo build, and then the program that it made.
. "$(dirname "$0")/../app.sh"
needs cargo

export CARGO_TARGET_DIR=$PWD/target
cargo init --quiet --vcs none --name words
cat >src/main.rs <<'EOF'
fn main() {
    let words = |step: u32| (0..200_000u32).map(|n| (n * step).to_string()).collect::<std::collections::BTreeSet<_>>();
    let threads: Vec<_> = (1..5).map(|step| std::thread::spawn(move || words(step))).collect();
    threads.into_iter().for_each(|thread| println!("{:?}", thread.join().unwrap().last()));
}
EOF
"${on_heap[@]}" cargo build --quiet --offline --release
sha256sum target/release/words
"${on_heap[@]}" target/release/words
