//! The one place that knows bincode. Everything encoded starts with its format's version.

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

/// A kind of encoded data, and the version of it that this build reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    pub version: u8,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    #[error(
        "the {name} has format version {found}, and this berth knows only version {known}; run the same release everywhere"
    )]
    Version { name: &'static str, found: u8, known: u8 },
    #[error("the {name} is malformed: {why}")]
    Malformed { name: &'static str, why: String },
}

impl From<CodecError> for std::io::Error {
    fn from(error: CodecError) -> Self {
        match error {
            // Data from another release is not damaged, and must not be treated so.
            CodecError::Version { .. } => Self::new(std::io::ErrorKind::Unsupported, error),
            CodecError::Malformed { .. } => Self::new(std::io::ErrorKind::InvalidData, error),
        }
    }
}

impl Format {
    pub fn encode(self, value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
        let mut bytes = vec![self.version];
        self.append(&mut bytes, value)?;
        Ok(bytes)
    }

    /// How many bytes a value takes.
    pub fn size(self, value: &impl Serialize) -> Result<usize, CodecError> {
        bincode::serde::encode_into_std_write(value, &mut std::io::sink(), CONFIG)
            .map_err(|error| self.malformed(error))
    }

    /// Adds another value to encoded data.
    pub fn append(self, bytes: &mut Vec<u8>, value: &impl Serialize) -> Result<(), CodecError> {
        bincode::serde::encode_into_std_write(value, bytes, CONFIG)
            .map(drop)
            .map_err(|error| self.malformed(error))
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, CodecError> {
        self.last(self.open(bytes)?)
    }

    /// Checks the version, and returns the values that follow it.
    pub fn open(self, bytes: &[u8]) -> Result<&[u8], CodecError> {
        match bytes.split_first() {
            Some((&found, rest)) if found == self.version => Ok(rest),
            Some((&found, _)) => Err(CodecError::Version { name: self.name, found, known: self.version }),
            None => Err(self.malformed("it is empty")),
        }
    }

    /// Takes one value off the front.
    pub fn next<T: DeserializeOwned>(self, bytes: &mut &[u8]) -> Result<T, CodecError> {
        let (value, used) =
            bincode::serde::decode_from_slice(bytes, CONFIG).map_err(|error| self.malformed(error))?;
        *bytes = &bytes[used..];
        Ok(value)
    }

    /// Takes the only value left. bincode alone would ignore trailing bytes.
    pub(crate) fn last<T: DeserializeOwned>(self, mut bytes: &[u8]) -> Result<T, CodecError> {
        let value = self.next(&mut bytes)?;
        if bytes.is_empty() { Ok(value) } else { Err(self.malformed("it has trailing bytes")) }
    }

    pub fn malformed(self, why: impl ToString) -> CodecError {
        CodecError::Malformed { name: self.name, why: why.to_string() }
    }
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
