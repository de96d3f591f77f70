//! Where sled's file stops making sense, which sled itself never says. It serves error messages alone.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

const SEGMENT: usize = 512 << 10;
const SEGMENT_HEADER: usize = 20;
/// No message starts this close to a segment's end.
const MESSAGE_HEADER: usize = 32;
/// The kind of message that closes a segment early.
const CAP: u8 = 2;

/// The offset of the oldest message that cannot be read, which in a sound file is its end.
pub(super) fn first_break(path: &Path) -> u64 {
    let Ok(file) = File::open(path) else { return 0 };
    let mut breaks = BTreeMap::new();
    let mut start = 0;
    let mut segment = Vec::new();
    while (&file).take(SEGMENT as u64).read_to_end(&mut segment).is_ok_and(|count| count > 0) {
        match number(&segment) {
            Some(number) => breaks.extend(walk(&segment, number).map(|at| (number, start + at as u64))),
            None if segment.iter().any(|&byte| byte != 0) => return start,
            None => {}
        }
        start += segment.len() as u64;
        segment.clear();
    }
    breaks.into_values().next().unwrap_or(start)
}

/// A segment's place in the order of writing.
fn number(segment: &[u8]) -> Option<u64> {
    let (sum, fields) = segment.get(..SEGMENT_HEADER)?.split_first_chunk()?;
    let position = u64::from_le_bytes(*fields.first_chunk()?) ^ (u64::MAX >> 1);
    (u32::from_le_bytes(*sum) == !crc32fast::hash(fields)).then_some(position / SEGMENT as u64)
}

fn walk(segment: &[u8], number: u64) -> Option<usize> {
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

/// Its kind, and its length with its header.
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
