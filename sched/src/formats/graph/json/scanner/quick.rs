//! Short cuts through JSON as programs write it. Each leaves anything else unread.

use crate::formats::graph::json::Json;

impl Json<'_> {
    /// Steps over `}` or `, "key": `, and says whether it was a key.
    #[inline(always)]
    pub(in crate::formats::graph::json) fn usual_key(&mut self) -> Option<bool> {
        let window: &[u8; 32] = self.buffer.get(self.next..)?.first_chunk()?;
        let quote = match (self.opened, window) {
            (_, [b'}', ..]) => {
                (self.next, self.opened) = (self.next + 1, false);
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
        self.key_at = self.place(self.next + quote);
        (self.start, self.length, self.opened) = (self.next + quote + 1, length, false);
        self.next += value;
        Some(true)
    }

    /// Steps over a number below a billion, quoted or not, that has no sign or leading zero.
    #[inline(always)]
    pub(in crate::formats::graph) fn usual_number(&mut self) -> Option<u32> {
        let window: &[u8; 12] = self.buffer.get(self.next..)?.first_chunk()?;
        let first = usize::from(window[0] == b'"');
        let mut end = first;
        let mut number = 0;
        while end < first + 9 && window[end].is_ascii_digit() {
            (end, number) = (end + 1, number * 10 + u32::from(window[end] - b'0'));
        }
        let closed = if first == 1 { window[end] == b'"' } else { matches!(window[end], b',' | b'}') };
        if !closed || end == first || (window[first] == b'0' && end > first + 1) {
            return None;
        }
        self.next += end + first;
        Some(number)
    }
}

/// How many of eight bytes come before a quote, a backslash, a control character or non-ASCII.
#[inline(always)]
pub(super) fn plain_bytes(word: u64) -> usize {
    const ONES: u64 = u64::MAX / 255;
    // A subtraction that borrows sets a byte's top bit. It can spoil only later bytes.
    let is = |byte: u8| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES);
    let special = (word | is(b'"') | is(b'\\') | word.wrapping_sub(ONES * 0x20)) & (ONES * 0x80);
    special.trailing_zeros() as usize / 8
}
