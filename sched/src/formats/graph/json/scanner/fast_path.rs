//! Fast paths for JSON as programs usually write it. On any other text they return `None` and consume
//! nothing, and the caller then takes the general path.

use crate::formats::graph::json::Json;

impl Json<'_> {
    /// Consumes `, "key": ` and returns `Some(true)`, or consumes `}` and returns `Some(false)`. It handles
    /// keys of up to 16 plain bytes whose value is a string, an object or a number.
    #[inline(always)]
    pub(in crate::formats::graph::json) fn fast_key(&mut self) -> Option<bool> {
        let window: &[u8; 32] = self.buffer.get(self.next..)?.first_chunk()?;
        let quote = match (self.opened, window) {
            (_, [b'}', ..]) => {
                self.next += 1;
                self.opened = false;
                return Some(false);
            }
            (true, [b'"', ..]) => 0,
            (false, [b',', b'"', ..]) => 1,
            (false, [b',', b' ', b'"', ..]) => 2,
            _ => return None,
        };
        let plain = |from: usize| Some(plain_bytes(u64::from_le_bytes(*window[from..].first_chunk()?)));
        let length = match plain(quote + 1)? {
            8 => 8 + plain(quote + 9)?,
            short => short,
        };
        let end = quote + 1 + length;
        let value = match window[end..] {
            [b'"', b':', b' ', b'"' | b'{' | b'-' | b'0'..=b'9', ..] => end + 3,
            [b'"', b':', b'"' | b'{' | b'-' | b'0'..=b'9', ..] => end + 2,
            _ => return None,
        };
        self.key_at = self.position_of(self.next + quote);
        self.start = self.next + quote + 1;
        self.length = length;
        self.opened = false;
        self.next += value;
        Some(true)
    }

    /// Reads a number of up to nine digits, with or without quotes, that has no sign and no leading zero.
    #[inline(always)]
    pub(in crate::formats::graph) fn fast_number(&mut self) -> Option<u32> {
        let window: &[u8; 12] = self.buffer.get(self.next..)?.first_chunk()?;
        let first = usize::from(window[0] == b'"');
        let mut end = first;
        let mut number = 0;
        while end < first + 9 && window[end].is_ascii_digit() {
            number = number * 10 + u32::from(window[end] - b'0');
            end += 1;
        }
        let closed = if first == 1 { window[end] == b'"' } else { matches!(window[end], b',' | b'}') };
        if !closed || end == first || (window[first] == b'0' && end > first + 1) {
            return None;
        }
        self.next += end + first;
        Some(number)
    }
}

/// How many of the eight bytes of `word`, from the lowest, come before the first quote, backslash, control
/// character or non-ASCII byte. Returns 8 if there is none.
#[inline(always)]
pub(super) fn plain_bytes(word: u64) -> usize {
    const ONES: u64 = u64::MAX / 255;
    // Each subtraction sets the top bit of a byte that matches, by borrowing. A borrow can also corrupt the
    // bytes above it, but only the lowest match is used.
    let is = |byte: u8| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES);
    let special = (word | is(b'"') | is(b'\\') | word.wrapping_sub(ONES * 0x20)) & (ONES * 0x80);
    special.trailing_zeros() as usize / 8
}
