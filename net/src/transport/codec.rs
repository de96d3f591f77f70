//! How messages and stored data are encoded. This is the only module that uses bincode.
//!
//! Everything encoded starts with one byte, its format version. Fields and variants are marked with the
//! version that added them (see `berth_sched::version`), so one set of types can read and write every
//! version.

use berth_sched::version::Version;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes in one call or one reply.
pub const MAX_FRAME: usize = 32 << 20;

/// bincode's settings. Without a limit on memory, nine bytes of input could claim enough to abort the
/// process. The limit counts integers at their decoded width, so it is 16 times a frame, to leave room for a
/// whole frame of them.
const CONFIG: bincode::config::Configuration<
    bincode::config::LittleEndian,
    bincode::config::Varint,
    bincode::config::Limit<{ 16 * MAX_FRAME }>,
> = bincode::config::standard().with_limit();

/// A kind of encoded data, at one format version. It writes that version, and reads that version or any
/// earlier one.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// What error messages call this kind of data, such as `snapshot`.
    name: &'static str,
    version: Version,
}

/// Why a value could not be encoded or decoded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    /// The data was written by a later release.
    #[error(
        "the {name} has format version {found}, and this berth knows none after {known}; use a newer release"
    )]
    Version { name: &'static str, found: Version, known: Version },
    /// The value uses a field or a variant that the version being written does not have.
    #[error("the {name} needs format version {needed}")]
    NeedsVersion { name: &'static str, needed: Version },
    /// The bytes are not what any release would have written.
    #[error("the {name} is malformed: {why}")]
    Malformed { name: &'static str, why: String },
}

impl From<CodecError> for std::io::Error {
    fn from(error: CodecError) -> Self {
        match error {
            // Data from another release is not damaged. `InvalidData` would make a server try to repair it.
            CodecError::Version { .. } | CodecError::NeedsVersion { .. } => {
                Self::new(std::io::ErrorKind::Unsupported, error)
            }
            CodecError::Malformed { .. } => Self::new(std::io::ErrorKind::InvalidData, error),
        }
    }
}

impl Format {
    /// A format at the newest version. `name` is what error messages call the data.
    pub const fn new(name: &'static str) -> Self {
        Self { name, version: Version::NEWEST }
    }

    /// The same kind of data at another version.
    pub const fn at(self, version: Version) -> Self {
        Self { version, ..self }
    }

    pub fn version(self) -> Version {
        self.version
    }

    /// Encodes the version byte, and then the value.
    pub fn encode(self, value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
        // Most values are short, and growing the buffer from one byte would take six allocations.
        let mut bytes = Vec::with_capacity(256);
        bytes.push(self.version.0);
        self.append(&mut bytes, value)?;
        Ok(bytes)
    }

    /// Encodes a value in the lowest version that can express it, so that it gets the same bytes as from an
    /// older release.
    pub fn encode_lowest(self, value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
        self.in_lowest(|format| format.encode(value))
    }

    /// Returns the lowest version that can express a value, and the value's encoded size in bytes in that
    /// version.
    pub fn measure(self, value: &impl Serialize) -> Result<(Version, usize), CodecError> {
        self.in_lowest(|format| Ok((format.version, format.write(&mut std::io::sink(), value)?)))
    }

    /// A value's encoded size in bytes, in the lowest version that can express it.
    pub fn size(self, value: &impl Serialize) -> Result<usize, CodecError> {
        self.measure(value).map(|(_, bytes)| bytes)
    }

    /// Runs `encode` at the first version, and again at any later version that it turns out to need.
    fn in_lowest<T>(self, encode: impl Fn(Self) -> Result<T, CodecError>) -> Result<T, CodecError> {
        let mut version = Version::FIRST;
        loop {
            match encode(self.at(version)) {
                Err(CodecError::NeedsVersion { needed, .. }) if needed <= self.version => version = needed,
                result => return result,
            }
        }
    }

    /// Appends another value to encoded data, without a version byte.
    pub fn append(self, bytes: &mut Vec<u8>, value: &impl Serialize) -> Result<(), CodecError> {
        self.write(bytes, value).map(drop)
    }

    fn write(self, to: &mut impl std::io::Write, value: &impl Serialize) -> Result<usize, CodecError> {
        match self.version.scope(|| bincode::serde::encode_into_std_write(value, to, CONFIG)) {
            (Ok(bytes), _) => Ok(bytes),
            (Err(_), Some(needed)) => Err(CodecError::NeedsVersion { name: self.name, needed }),
            (Err(error), None) => Err(self.malformed(error)),
        }
    }

    /// Decodes a version byte and exactly one value.
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, CodecError> {
        let (format, values) = self.open(bytes)?;
        format.last(values)
    }

    /// Reads the version byte. Returns the format at that version, and the bytes that follow.
    pub fn open(self, bytes: &[u8]) -> Result<(Self, &[u8]), CodecError> {
        let (&first, values) = bytes.split_first().ok_or_else(|| self.malformed("it is empty"))?;
        let found = Version(first);
        if found < Version::FIRST {
            return Err(self.malformed("it has no format version"));
        }
        if found > self.version {
            return Err(CodecError::Version { name: self.name, found, known: self.version });
        }
        Ok((self.at(found), values))
    }

    /// Decodes one value, and advances `bytes` past it.
    pub fn next<T: DeserializeOwned>(self, bytes: &mut &[u8]) -> Result<T, CodecError> {
        let (decoded, _) = self.version.scope(|| bincode::serde::decode_from_slice(bytes, CONFIG));
        let (value, used) = decoded.map_err(|error| self.malformed(error))?;
        *bytes = &bytes[used..];
        Ok(value)
    }

    /// Decodes one value that must fill all of `bytes`. bincode alone would ignore trailing bytes.
    pub fn last<T: DeserializeOwned>(self, mut bytes: &[u8]) -> Result<T, CodecError> {
        let value = self.next(&mut bytes)?;
        if bytes.is_empty() { Ok(value) } else { Err(self.malformed("it has trailing bytes")) }
    }

    /// Decodes a version byte, a value and the checksum that [`with_checksum`] added, and advances `bytes`
    /// past them.
    pub fn next_checked<T: DeserializeOwned>(self, bytes: &mut &[u8]) -> Result<T, CodecError> {
        let (format, mut rest) = self.open(bytes)?;
        let value = format.next(&mut rest)?;
        if format.version > Version::FIRST {
            let sum = crc32fast::hash(&bytes[..bytes.len() - rest.len()]).to_le_bytes();
            rest = rest.strip_prefix(&sum).ok_or_else(|| self.malformed("its checksum is wrong"))?;
        }
        *bytes = rest;
        Ok(value)
    }

    pub fn malformed(self, why: impl ToString) -> CodecError {
        CodecError::Malformed { name: self.name, why: why.to_string() }
    }
}

/// Appends a CRC-32 to one encoded value, unless the value is in format version 1, which has no checksum.
pub fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    if bytes.first() > Some(&Version::FIRST.0) {
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    }
    bytes
}

/// Computes a 128-bit digest, the first half of SHA-256, of all the bytes that are written to it.
pub struct Digest(ring::digest::Context);

impl Default for Digest {
    fn default() -> Self {
        Self(ring::digest::Context::new(&ring::digest::SHA256))
    }
}

impl Digest {
    pub fn finish(self) -> [u8; 16] {
        let full = self.0.finish();
        std::array::from_fn(|index| full.as_ref()[index])
    }
}

impl std::io::Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The [`Digest`] of some bytes.
pub fn digest(bytes: &[u8]) -> [u8; 16] {
    let mut digest = Digest::default();
    digest.0.update(bytes);
    digest.finish()
}
