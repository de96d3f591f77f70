//! Finds the offset at which sled's file is damaged, which sled itself never says. The result is used only in
//! error messages.
//!
//! The file is a series of segments of equal size. Each has a header, and then messages with checksums.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The size of a segment, in bytes.
const SEGMENT: usize = 512 << 10;
/// The size of a segment's header, in bytes.
const SEGMENT_HEADER: usize = 20;
/// The largest size of a message's header. No message starts this close to a segment's end.
const MESSAGE_HEADER: usize = 32;
/// The kind of message with which sled closes a segment before it is full.
const CAP: u8 = 2;

/// The file offset of the earliest-written message that cannot be read. In an undamaged file, that is where
/// the data ends.
pub(super) fn first_break(path: &Path) -> u64 {
    let Ok(file) = File::open(path) else { return 0 };
    let mut breaks = BTreeMap::new();
    let mut start = 0;
    let mut segment = Vec::new();
    while (&file).take(SEGMENT as u64).read_to_end(&mut segment).is_ok_and(|count| count > 0) {
        match segment_number(&segment) {
            Some(number) => {
                if let Some(offset) = first_break_in(&segment, number) {
                    breaks.insert(number, start + offset as u64);
                }
            }
            None if segment.iter().any(|&byte| byte != 0) => return start,
            None => {}
        }
        start += segment.len() as u64;
        segment.clear();
    }
    breaks.into_values().next().unwrap_or(start)
}

/// A segment's place in the order of writing, or `None` if its header is not valid.
fn segment_number(segment: &[u8]) -> Option<u64> {
    let (sum, fields) = segment.get(..SEGMENT_HEADER)?.split_first_chunk()?;
    let position = u64::from_le_bytes(*fields.first_chunk()?) ^ (u64::MAX >> 1);
    (u32::from_le_bytes(*sum) == !crc32fast::hash(fields)).then_some(position / SEGMENT as u64)
}

/// The offset within a segment of its first unreadable message, or `None` if it is readable to its end.
fn first_break_in(segment: &[u8], number: u64) -> Option<usize> {
    let mut at = SEGMENT_HEADER;
    while at <= SEGMENT - MESSAGE_HEADER {
        match message(&segment[at..], number) {
            Some((CAP, _)) => break,
            Some((_, length)) => at += length,
            None => return Some(at),
        }
    }
    None
}

/// Returns the kind of the message at the start of `bytes`, and its length with its header. Returns `None` if
/// its checksum is wrong, or if it is left over from an earlier use of the segment.
fn message(bytes: &[u8], segment: u64) -> Option<(u8, usize)> {
    let (sum, rest) = bytes.split_first_chunk()?;
    let (&kind, mut rest) = rest.split_first()?;
    let length = varint(&mut rest)?;
    let number = varint(&mut rest)?;
    let _page = varint(&mut rest)?;
    let header = &bytes[4..bytes.len() - rest.len()];
    let body = rest.get(..usize::try_from(length).ok()?)?;
    let is_whole = u32::from_le_bytes(*sum) == !crc32fast::hash(&[body, header].concat());
    (is_whole && number == segment).then_some((kind, 4 + header.len() + body.len()))
}

/// Reads one of sled's variable-length integers, and advances `bytes` past it.
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let first = u64::from(*bytes.split_off_first()?);
    let mut next = || bytes.split_off_first().copied().map(u64::from);
    match first {
        ..=240 => Some(first),
        241..=248 => Some(240 + 256 * (first - 241) + next()?),
        249 => Some(2288 + 256 * next()? + next()?),
        _ => (0..first - 247).try_fold(0, |value, byte| Some(value | next()? << (8 * byte))),
    }
}
