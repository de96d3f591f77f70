//! A pull parser for JSON that holds one token at a time, and forgives comments and trailing commas.
//!
//! serde_json reads a stream a byte at a time: merely skipping a large graph takes most of the time
//! that loading it may. It also has no comments, and no positions for what it has accepted.

mod scanner;

pub(super) use self::scanner::Json;
use super::whole_number;
use crate::text;
use crate::text::ParseError;

const MAX_NESTING: u32 = 128;
/// How many unknown keys of an object are kept as possible slips.
const MAX_STRAYS: usize = 16;

/// A line and a column.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct At(u32, u32);

impl At {
    pub(super) fn mistake(self, message: impl Into<String>) -> ParseError {
        let at = (self.0 > 0).then_some((self.0 as usize, self.1 as usize));
        ParseError { at, message: message.into() }
    }
}

/// An object that is being read.
#[derive(Default)]
pub(super) struct Object {
    pub(super) at: At,
    strays: Vec<(At, String)>,
}

impl Object {
    /// Passes over the value of a key that means nothing here.
    pub(super) fn skip(&mut self, json: &mut Json<'_>) -> Result<(), ParseError> {
        if self.strays.len() < MAX_STRAYS && json.token().len() < 32 {
            self.strays.push((json.key_at(), json.text().to_owned()));
        }
        json.skip()
    }

    /// The mistake of writing something close to `key` instead of it.
    pub(super) fn slip(&self, key: &str) -> Option<ParseError> {
        let (at, stray) =
            self.strays.iter().find(|(_, stray)| text::spelling::meant(stray, &[key]).is_some())?;
        Some(at.mistake(format!("unknown key `{stray}`; did you mean `{key}`?")))
    }

    pub(super) fn lacks(&self, what: &str, key: &str) -> ParseError {
        self.slip(key).unwrap_or_else(|| self.at.mistake(format!("{what} has no `{key}`")))
    }
}

impl Json<'_> {
    /// Enters an object, whose entries [`Self::key`] then steps through.
    #[inline]
    pub(super) fn object(&mut self) -> Result<Object, ParseError> {
        Ok(Object { at: self.open(b'{', "an object in braces")?, strays: Vec::new() })
    }

    /// Makes the next key the token, or leaves the object. A key set to `null` counts as absent.
    #[inline(always)]
    pub(super) fn key(&mut self) -> Result<bool, ParseError> {
        self.usual_key().map_or_else(|| self.any_key(), Ok)
    }

    fn any_key(&mut self) -> Result<bool, ParseError> {
        while self.more(b'}')? {
            self.name()?;
            if self.peek()? != b'n' {
                return Ok(true);
            }
            self.scalar()?;
        }
        Ok(false)
    }

    /// Reads a list with one call of `item` for each element.
    pub(super) fn list(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<(), ParseError>,
    ) -> Result<(), ParseError> {
        self.open(b'[', "a list in brackets")?;
        while self.more(b']')? {
            item(self)?;
        }
        Ok(())
    }

    /// A string, or a number as it was written.
    pub(super) fn string(&mut self) -> Result<&str, ParseError> {
        self.scalar()?;
        Ok(self.text())
    }

    /// A whole number, quoted or not.
    #[inline(always)]
    pub(super) fn integer(&mut self) -> Result<i64, ParseError> {
        self.usual_number().map_or_else(|| self.any_integer(), |number| Ok(number.into()))
    }

    fn any_integer(&mut self) -> Result<i64, ParseError> {
        let at = self.at()?;
        if let Some(number) = digits(self.scalar()?) {
            return Ok(number);
        }
        let text = self.text();
        whole_number(text).ok_or_else(|| at.mistake(format!("`{text:.40}` is not a whole number in range")))
    }

    pub(super) fn skip(&mut self) -> Result<(), ParseError> {
        self.skip_within(MAX_NESTING)
    }

    /// Skips a value that may be as long as a whole graph.
    pub(super) fn skip_large(&mut self) -> Result<(), ParseError> {
        self.stretch = u64::MAX;
        self.skip().map(|()| self.progress())
    }

    fn skip_within(&mut self, levels: u32) -> Result<(), ParseError> {
        match self.peek()? {
            b'{' | b'[' if levels == 0 => {
                Err(self.at()?.mistake(format!("values may be nested {MAX_NESTING} deep")))
            }
            b'[' => self.list(|json| json.skip_within(levels - 1)),
            b'{' => {
                self.object()?;
                while self.key()? {
                    self.skip_within(levels - 1)?;
                }
                Ok(())
            }
            _ => self.scalar().map(drop),
        }
    }
}

/// The value of a few plain digits.
#[inline]
pub(super) fn digits(text: &[u8]) -> Option<i64> {
    if !(1..=18).contains(&text.len()) {
        return None;
    }
    text.iter().try_fold(0, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + i64::from(byte - b'0')))
}
