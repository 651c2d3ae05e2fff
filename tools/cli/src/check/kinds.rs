//! The kinds of finding: their families, and what each means.

use kerf_records::check::Kind::{self, *};

pub const FREES: [Kind; 3] = [DoubleFree, InvalidFree, MismatchedFree];
pub const READS: [Kind; 2] = [OverflowRead, UseAfterFreeRead];
pub const WRITES: [Kind; 3] = [OverflowWrite, UnderflowWrite, UseAfterFreeWrite];
pub const CRASHES: [Kind; 2] = [Crash, StackOverflow];
pub const LEAKS: [Kind; 4] = [LeakDefinite, LeakIndirect, LeakPossible, LeakReachable];

/// Classes of leak, as Valgrind's flags and suppressions list them: `definite,possible`.
#[derive(Clone)]
pub struct LeakKinds(pub Vec<Kind>);

impl LeakKinds {
    pub fn contains(&self, kind: Kind) -> bool {
        self.0.contains(&kind)
    }
}

impl std::str::FromStr for LeakKinds {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut kinds = Vec::new();
        for word in list.split(',').map(str::trim) {
            match (
                word,
                LEAKS.into_iter().find(|&kind| leak_class(kind) == word),
            ) {
                (_, Some(kind)) => kinds.push(kind),
                ("all", _) => kinds.extend(LEAKS),
                ("none", _) => {}
                _ => {
                    return Err(format!(
                        "{word:?} is not definite, indirect, possible, reachable, all or none"
                    ));
                }
            }
        }
        Ok(Self(kinds))
    }
}

pub fn leak_class(kind: Kind) -> String {
    kind.name().replace("leak-", "")
}

/// What has happened, and what to do about it.
pub fn explanation(kind: Kind) -> (&'static str, &'static str) {
    const BOUNDS: &str = "Compare the offset with the size that was allocated. A string needs one \
        more byte for its terminator, and an array's last index is one less than its length.";
    const LIFETIME: &str = "Free the block after its last use, or stop using the pointer. A \
        pointer into a block also goes stale when realloc or a growing container moves it.";
    match kind {
        DoubleFree => (
            "A heap block is freed when it has been freed already.",
            "Give the block one owner, and remove one of the two frees that the stacks show.",
        ),
        InvalidFree => (
            "An address that is not the start of a heap block is freed.",
            "Free the very pointer that the allocator returned, and never a local or a global.",
        ),
        MismatchedFree => (
            "A heap block is released by a call that does not match the one that allocated it.",
            "Pair malloc with free, new with delete and new[] with delete[]. An object that is \
             deleted through its base class needs a virtual destructor.",
        ),
        OverflowWrite => (
            "Memory past the end of a heap block or a variable is written.",
            BOUNDS,
        ),
        OverflowRead => ("Memory outside a heap block or a variable is read.", BOUNDS),
        UnderflowWrite => (
            "Memory before the start of a heap block is written.",
            "Look for a negative index, such as the last element of an empty array.",
        ),
        UseAfterFreeRead => ("A heap block is read after it has been freed.", LIFETIME),
        UseAfterFreeWrite => ("A heap block is written after it has been freed.", LIFETIME),
        UninitialisedRead => (
            "Bytes of a heap block are used before anything has been written to them.",
            "Set every field, padding included if the bytes are sent out, or allocate with calloc.",
        ),
        Overlap => (
            "The source and the destination of a copy overlap, where that is undefined.",
            "Use memmove, or copy through another buffer.",
        ),
        Crash => (
            "An instruction faults, and the process does not recover.",
            "An address near zero is a null pointer plus a field's offset. For a death test, name \
             the function in --expect-crash.",
        ),
        StackOverflow => (
            "A thread uses up its stack.",
            "Give the recursion a base case or a depth limit, or move a large array to the heap.",
        ),
        LeakDefinite => (
            "Nothing points to a heap block any more, so it can never be freed.",
            "Free the block on every path that drops the last pointer to it, error paths included.",
        ),
        LeakIndirect => (
            "Only blocks that are themselves lost point to a heap block.",
            "Fix the definite leaks first, which usually takes these with them.",
        ),
        LeakPossible => (
            "Every path to a heap block goes through a pointer into the middle of a block.",
            "If the program holds the block that way on purpose, suppress this. Otherwise free it.",
        ),
        LeakReachable => (
            "A heap block is still in use when the program ends.",
            "Free it before exit, or leave reachable blocks out of --show-leak-kinds.",
        ),
    }
}
