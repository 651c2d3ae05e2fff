//! The syntax that `printf` and `scanf` formats share.

/// The unread part of a format.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// The index that the `2$` of `%2$s` stands for.
    pub fn parse_position(&mut self) -> Option<usize> {
        let before = self.0;
        let position = self
            .parse_number()
            .checked_sub(1)
            .filter(|_| self.skip_byte(b'$'));
        if position.is_none() {
            self.0 = before;
        }
        position
    }

    /// Zero if there are no digits.
    pub fn parse_number(&mut self) -> usize {
        let digits = self.take_while(|byte| byte.is_ascii_digit()).iter();
        digits.fold(0, |number: usize, digit| {
            number
                .saturating_mul(10)
                .saturating_add((digit - b'0').into())
        })
    }

    pub fn take_byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn skip_byte(&mut self, expected: u8) -> bool {
        let after = self.0.strip_prefix(&[expected]);
        self.0 = after.unwrap_or(self.0);
        after.is_some()
    }

    pub fn take_while(&mut self, predicate: impl Fn(u8) -> bool) -> &'a [u8] {
        let len = self.0.iter().take_while(|&&byte| predicate(byte)).count();
        let taken;
        (taken, self.0) = self.0.split_at(len);
        taken
    }
}
