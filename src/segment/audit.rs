//! Checks the invariants of one arena's segments.

use super::{Chunk, FreeRange, Segments, Tag};

impl Segments {
    /// `chunks` are all that the arena has, in address order.
    pub fn audit(&self, chunks: &[Chunk]) {
        let (mut mapped_bytes, mut free_bytes, mut dirty_bytes) = (0, 0, 0);
        let (mut free_chunks, mut previous) = (Vec::new(), None::<(Chunk, Tag)>);
        for &chunk in chunks {
            let tag = chunk.tag();
            let predecessor = previous.filter(|(_, tag)| !tag.has(Tag::LAST));
            assert_eq!(tag.has(Tag::FIRST), predecessor.is_none());
            let free_predecessor = predecessor.filter(|(_, tag)| tag.has(Tag::FREE));
            assert_eq!(
                chunk.get_free_predecessor(tag),
                free_predecessor.map(|it| it.0)
            );
            mapped_bytes += tag.block_size();
            if tag.has(Tag::FREE | Tag::PURGING) {
                free_bytes += tag.block_size();
            }
            if tag.has(Tag::FREE) {
                assert!(free_predecessor.is_none(), "free chunks are adjacent");
                dirty_bytes += FreeRange::load(chunk, tag).dirty.bytes;
                free_chunks.push(chunk.start());
            }
            previous = Some((chunk, tag));
        }
        assert_eq!(
            (mapped_bytes, free_bytes, dirty_bytes, free_chunks.len()),
            (
                self.mapped_bytes,
                self.free_bytes,
                self.dirty_bytes,
                self.free_count
            )
        );
        let mut listed = Vec::from_iter(self.top.map(Chunk::start));
        assert!(
            self.get_top()
                .is_none_or(|top| top.end == self.top_end && top.is_last())
        );
        for (bins, is_dirty) in [(&self.dirty_bins, true), (&self.clean_bins, false)] {
            bins.audit(|chunk| chunk.tag().block_size());
            for chunk in bins.lists().iter().flat_map(|bin| bin.iter()) {
                assert_eq!(
                    FreeRange::load(chunk, chunk.tag()).is_mostly_dirty(),
                    is_dirty
                );
                listed.push(chunk.start());
            }
        }
        listed.sort_unstable();
        assert_eq!(listed, free_chunks);
    }
}
