//! Format versions, and the markers that say in which version a field or a variant is new.
//!
//! bincode writes no names or counts, so a struct without its newer fields has exactly the bytes of an older release.
//! The codec says which version it reads or writes through [`Version::scope`]. JSON is never in a scope, and so has
//! every field. `docs/contributing.md` has the recipe for using the markers.

use std::cell::Cell;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// A version of all that berth stores and sends, and of what its commands do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u8);

thread_local! {
    static CURRENT: Cell<Version> = const { Cell::new(Version::NEWEST) };
    /// Set by a marker that fails. bincode keeps no more of an error than its text.
    static NEEDED: Cell<Option<Version>> = const { Cell::new(None) };
}

impl Version {
    pub const FIRST: Self = Self(1);
    /// The one that this build prefers. It reads and writes every earlier one too.
    pub const NEWEST: Self = Self(2);

    /// Encodes or decodes in this version. It also returns the later version that a marker needed, if one did.
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> (T, Option<Self>) {
        let _outer = Outer(CURRENT.replace(self));
        NEEDED.set(None);
        let result = work();
        (result, NEEDED.take())
    }

    fn is_in_scope(self) -> bool {
        CURRENT.get() >= self
    }

    fn require(self) -> Result<(), String> {
        if self.is_in_scope() {
            return Ok(());
        }
        NEEDED.set(Some(self));
        Err(format!("it needs format version {self}"))
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Puts a scope's outer version back, even after a panic.
struct Outer(Version);

impl Drop for Outer {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// Marks a field that is new in version `N`. Its default must mean what earlier versions did.
///
/// An earlier version reads it as the default, and fails to write any other value.
pub struct Since<const N: u8>;

impl<const N: u8> Since<N> {
    pub fn serialize<T, S>(value: &T, to: S) -> Result<S::Ok, S::Error>
    where
        T: Serialize + Default + PartialEq,
        S: Serializer,
    {
        if *value == T::default() {
            ShownSince::<N>::serialize(value, to)
        } else {
            NewIn::<N>::serialize(value, to)
        }
    }

    pub fn deserialize<'de, T, D>(from: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de> + Default,
        D: Deserializer<'de>,
    {
        ShownSince::<N>::deserialize(from)
    }
}

/// Marks a field that is new in version `N`, and that an older peer can do without. It is never for stored types.
///
/// An earlier version reads it as the default, and drops its value in writing.
pub struct ShownSince<const N: u8>;

impl<const N: u8> ShownSince<N> {
    pub fn serialize<T: Serialize, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
        if Version(N).is_in_scope() { value.serialize(to) } else { to.serialize_unit() }
    }

    pub fn deserialize<'de, T, D>(from: D) -> Result<T, D::Error>
    where
        T: Deserialize<'de> + Default,
        D: Deserializer<'de>,
    {
        if Version(N).is_in_scope() {
            return T::deserialize(from);
        }
        <()>::deserialize(from)?;
        Ok(T::default())
    }
}

/// Marks the field of a variant or a call that is new in version `N`. An earlier version fails to read or write it.
pub struct NewIn<const N: u8>;

impl<const N: u8> NewIn<N> {
    pub fn serialize<T: Serialize, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
        Version(N).require().map_err(ser::Error::custom)?;
        value.serialize(to)
    }

    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
        Version(N).require().map_err(de::Error::custom)?;
        T::deserialize(from)
    }
}

/// Marks the cluster's version where it is stored. It is written in no earlier version than itself, so that a release
/// which does not know that version cannot apply the log any further.
pub(crate) struct InItself;

impl InItself {
    pub(crate) fn serialize<S: Serializer>(version: &Version, to: S) -> Result<S::Ok, S::Error> {
        version.require().map_err(ser::Error::custom)?;
        NewIn::<2>::serialize(version, to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Version, D::Error> {
        let version: Version = NewIn::<2>::deserialize(from)?;
        version.require().map_err(de::Error::custom)?;
        Ok(version)
    }
}
