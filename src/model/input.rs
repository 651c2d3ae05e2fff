//! Any bytes, read as choices.

use crate::size::SizeClass;

/// Reads as zeros past its end.
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// Takes as few bytes as can choose among so many values.
    pub fn below(&mut self, bound: usize) -> usize {
        let (mut value, mut choices) = (0, 1);
        while choices < bound {
            value = value << 8 | usize::from(self.0.split_off_first().copied().unwrap_or(0));
            choices <<= 8;
        }
        value % bound
    }

    /// As many small as large, and many at the edge of a class, a page or a tier.
    pub fn size(&mut self) -> usize {
        let edge = match self.below(256) {
            0..100 => return self.up_to_power(13),
            100..150 => return self.up_to_power(18),
            150..170 => return self.up_to_power(23),
            170..220 => SizeClass::get_block_size_at(self.below(SizeClass::COUNT)),
            220..255 => 1 << self.below(23),
            _ => 32 << 20,
        };
        (edge + 8).saturating_sub(self.below(64))
    }

    fn up_to_power(&mut self, most: usize) -> usize {
        let power = most - self.below(10);
        self.below(1 << power)
    }

    pub fn count(&mut self) -> usize {
        [1, 1, 1, 2, 5, 20, 150, 1200][self.below(8)]
    }
}
