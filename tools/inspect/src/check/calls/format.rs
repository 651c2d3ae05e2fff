//! Which arguments a `printf` format takes, and which of them are strings and numbers.

use super::cursor::Cursor;
use crate::check::numbers::Number;
use crate::sys::variadic::Class;

/// Later arguments go unchecked.
pub const MOST_ARGUMENTS: usize = 32;

/// A `%s`. Arguments are numbered from 0.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Insertion {
    pub is_wide: bool,
    pub precision: Option<Precision>,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Precision {
    Given(usize),
    InArgument(usize),
}

pub struct Format {
    /// `None` from the first argument whose class is not known.
    pub classes: [Option<Class>; MOST_ARGUMENTS],
    /// By argument.
    pub insertions: [Option<Insertion>; MOST_ARGUMENTS],
    /// By argument.
    pub numbers: [Option<Number>; MOST_ARGUMENTS],
}

impl Format {
    /// Stops at a conversion that it does not know, which the program may have registered.
    pub fn parse(text: &[u8]) -> Self {
        let mut parser = Parser {
            cursor: Cursor(text),
            next_argument: 0,
            format: Self {
                classes: [None; MOST_ARGUMENTS],
                insertions: [None; MOST_ARGUMENTS],
                numbers: [None; MOST_ARGUMENTS],
            },
        };
        while parser.conversion().is_some() {}
        parser.format
    }
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    next_argument: usize,
    format: Format,
}

impl Parser<'_> {
    fn conversion(&mut self) -> Option<()> {
        self.cursor.take_while(|byte| byte != b'%');
        self.cursor.skip_byte(b'%').then_some(())?;
        let position = self.cursor.parse_position();
        self.cursor.take_while(|byte| b"-+ #0'I".contains(&byte));
        self.amount()?;
        let precision = if self.cursor.skip_byte(b'.') {
            Some(self.amount()?)
        } else {
            None
        };
        let size = self.cursor.take_while(|byte| b"hlLqjzZt".contains(&byte));
        let letter = self.cursor.take_byte()?;
        let class = match letter {
            b'%' | b'm' => return Some(()),
            _ if b"diouxXbBcCsSpn".contains(&letter) => Class::Word,
            _ if !b"aAeEfFgG".contains(&letter) => return None,
            _ if matches!(size, b"L" | b"q" | b"ll") => Class::LongDouble,
            _ => Class::Double,
        };
        let argument = self.take(position, class)?;
        if matches!(letter, b's' | b'S') {
            let is_wide = letter == b'S' || !matches!(size, b"" | b"h" | b"hh");
            self.format.insertions[argument] = Some(Insertion { is_wide, precision });
        }
        self.format.numbers[argument] = match (class, letter) {
            (Class::LongDouble, _) | (_, b's' | b'S' | b'n') => None,
            (Class::Double, _) => Some(Number::Double),
            (_, b'c' | b'C') => Some(Number::Int),
            _ if letter == b'p' || !matches!(size, b"" | b"h" | b"hh") => Some(Number::Word),
            _ => Some(Number::Int),
        };
        Some(())
    }

    /// A width or a precision.
    fn amount(&mut self) -> Option<Precision> {
        if !self.cursor.skip_byte(b'*') {
            return Some(Precision::Given(self.cursor.parse_number()));
        }
        let position = self.cursor.parse_position();
        self.take(position, Class::Word).map(Precision::InArgument)
    }

    fn take(&mut self, position: Option<usize>, class: Class) -> Option<usize> {
        let argument = position.unwrap_or(self.next_argument);
        self.next_argument += usize::from(position.is_none());
        *self.format.classes.get_mut(argument)? = Some(class);
        Some(argument)
    }
}
