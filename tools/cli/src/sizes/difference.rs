//! What a header word says, and why the two allocators may disagree on one.

use crate::probe::{Answer, Reported};

const FLAGS: u64 = 7;
const MAPPED: u64 = 2;

impl Reported {
    pub fn chunk_size(self) -> u64 {
        self.header & !FLAGS
    }

    pub fn is_mapped(self) -> bool {
        self.header & MAPPED != 0
    }
}

pub fn explain(glibc: Answer, kerf: Answer) -> Option<&'static str> {
    if glibc == kerf {
        return None;
    }
    let (Some(glibc), Some(kerf)) = (glibc, kerf) else {
        return Some("the system refused the memory to one allocator and not to the other");
    };
    Some(if kerf.is_mapped() && !glibc.is_mapped() {
        "glibc still had room at the top of its heap, where it looks before the mmap threshold; \
         kerf maps every request at or above the threshold"
    } else if glibc.is_mapped() && !kerf.is_mapped() {
        "glibc mapped this request and kerf did not: their mmap thresholds differ"
    } else if glibc.chunk_size() == kerf.chunk_size() && glibc.usable == kerf.usable {
        "only the flag bits differ: glibc's tell of the neighbouring chunk and of the arena"
    } else if !glibc.is_mapped() && glibc.chunk_size() == kerf.chunk_size() + 16 {
        "glibc reused a free chunk whose last 16 bytes were too few to split off; \
         kerf always gives the size that the formula does"
    } else {
        "glibc rounded this request by another rule, as it does under some GLIBC_TUNABLES"
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_difference_has_its_own_reason() {
        let block = |header, usable| Some(Reported { header, usable });
        let reason = |glibc, kerf| explain(glibc, kerf).unwrap();
        assert_eq!(explain(block(33, 24), block(33, 24)), None);
        assert!(reason(block(131073, 131064), block(135170, 135152)).contains("top of its heap"));
        assert!(reason(block(2017, 2008), block(2001, 1992)).contains("too few to split"));
        assert!(reason(block(32, 24), block(33, 24)).contains("flag bits"));
        assert!(reason(None, block(33, 24)).contains("refused"));
    }
}
