//! The one place that knows bincode. Everything encoded starts with its format version.

use berth_sched::version::Version;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes in one message, in either direction.
pub const MAX_FRAME: usize = 32 << 20;

/// Without a limit, nine bytes can claim enough memory to abort the process. It counts integers at
/// their decoded width, so it leaves room for a whole frame of them.
const CONFIG: bincode::config::Configuration<
    bincode::config::LittleEndian,
    bincode::config::Varint,
    bincode::config::Limit<{ 16 * MAX_FRAME }>,
> = bincode::config::standard().with_limit();

/// A kind of encoded data. It is written in one version, and read in that or any earlier one.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    name: &'static str,
    version: Version,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    #[error(
        "the {name} has format version {found}, and this berth knows none after {known}; use a newer release"
    )]
    Version { name: &'static str, found: Version, known: Version },
    #[error("the {name} needs format version {needed}")]
    NeedsVersion { name: &'static str, needed: Version },
    #[error("the {name} is malformed: {why}")]
    Malformed { name: &'static str, why: String },
}

impl From<CodecError> for std::io::Error {
    fn from(error: CodecError) -> Self {
        match error {
            // Data from another release is not damaged, and must not be treated so.
            CodecError::Version { .. } | CodecError::NeedsVersion { .. } => {
                Self::new(std::io::ErrorKind::Unsupported, error)
            }
            CodecError::Malformed { .. } => Self::new(std::io::ErrorKind::InvalidData, error),
        }
    }
}

impl Format {
    /// In the newest version.
    pub const fn new(name: &'static str) -> Self {
        Self { name, version: Version::NEWEST }
    }

    pub const fn at(self, version: Version) -> Self {
        Self { version, ..self }
    }

    pub fn version(self) -> Version {
        self.version
    }

    pub fn encode(self, value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
        // Most values are short, and growing from one byte would take six allocations.
        let mut bytes = Vec::with_capacity(256);
        bytes.push(self.version.0);
        self.append(&mut bytes, value)?;
        Ok(bytes)
    }

    /// Encodes a value in the lowest version that holds it, so that it has the bytes that older releases gave it.
    pub fn encode_lowest(self, value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
        self.in_lowest(|format| format.encode(value))
    }

    /// The lowest version that holds a value, and how many bytes it takes there.
    pub fn measure(self, value: &impl Serialize) -> Result<(Version, usize), CodecError> {
        self.in_lowest(|format| Ok((format.version, format.write(&mut std::io::sink(), value)?)))
    }

    /// How many bytes a value takes, at least.
    pub fn size(self, value: &impl Serialize) -> Result<usize, CodecError> {
        self.measure(value).map(|(_, bytes)| bytes)
    }

    fn in_lowest<T>(self, encode: impl Fn(Self) -> Result<T, CodecError>) -> Result<T, CodecError> {
        let mut version = Version::FIRST;
        loop {
            match encode(self.at(version)) {
                Err(CodecError::NeedsVersion { needed, .. }) if needed <= self.version => version = needed,
                result => return result,
            }
        }
    }

    /// Adds another value to encoded data.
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

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, CodecError> {
        let (format, values) = self.open(bytes)?;
        format.last(values)
    }

    /// Reads the version. It returns the format at that version, and the values that follow.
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

    /// Takes one value off the front.
    pub fn next<T: DeserializeOwned>(self, bytes: &mut &[u8]) -> Result<T, CodecError> {
        let (decoded, _) = self.version.scope(|| bincode::serde::decode_from_slice(bytes, CONFIG));
        let (value, used) = decoded.map_err(|error| self.malformed(error))?;
        *bytes = &bytes[used..];
        Ok(value)
    }

    /// Takes the only value left. bincode alone would ignore trailing bytes.
    pub fn last<T: DeserializeOwned>(self, mut bytes: &[u8]) -> Result<T, CodecError> {
        let value = self.next(&mut bytes)?;
        if bytes.is_empty() { Ok(value) } else { Err(self.malformed("it has trailing bytes")) }
    }

    /// Takes a version and a value off the front, as [`with_checksum`] left them.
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

/// Adds a CRC-32 to one encoded value, unless it is in the first version, which has none.
pub fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    if bytes.first() > Some(&Version::FIRST.0) {
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    }
    bytes
}

/// The first half of SHA-256, of whatever is written to it.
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

pub fn digest(bytes: &[u8]) -> [u8; 16] {
    let mut digest = Digest::default();
    digest.0.update(bytes);
    digest.finish()
}
