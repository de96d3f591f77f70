//! How every record of the log is encoded: a format version, the value, and a CRC-32 of both.

use berth_net::codec::{CodecError, Format};
use berth_sched::version::Version;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const RECORD: Format = Format::new("log record");

/// Encodes a record in the lowest format version that can express it, so that an older release can read every
/// record that uses nothing new.
pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
    let mut bytes = RECORD.encode_lowest(value)?;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Ok(bytes)
}

/// Returns the lowest format version that can express a value, and the value's encoded size in bytes.
pub(crate) fn measure(value: &impl Serialize) -> Result<(Version, usize), CodecError> {
    RECORD.measure(value)
}

/// Verifies a record's checksum, and decodes the record.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    match bytes.split_last_chunk() {
        Some((body, sum)) if crc32fast::hash(body) == u32::from_le_bytes(*sum) => RECORD.decode(body),
        _ => Err(RECORD.malformed("its checksum is wrong")),
    }
}
