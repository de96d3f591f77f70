//! Format versions, which let servers and agents of different releases share a cluster, and the serde markers
//! that say in which version a field or a variant was added.
//!
//! bincode writes no field names or field counts, so a struct written without its newer fields has exactly
//! the bytes that an older release would write. The codec sets the version to read or write with
//! [`Version::scope`], and the markers consult it. JSON is never written within such a scope, so it has every
//! field. `docs/contributing.md` explains how to use the markers.

use std::cell::Cell;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// A format version. It fixes the encoding of everything that berth stores or sends, and the meaning of the
/// commands in the Raft log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u8);

thread_local! {
    /// The version that this thread is encoding or decoding.
    static CURRENT: Cell<Version> = const { Cell::new(Version::NEWEST) };
    /// The version that a marker needed when it failed. It is passed this way because bincode keeps only the
    /// text of a serde error.
    static NEEDED: Cell<Option<Version>> = const { Cell::new(None) };
}

impl Version {
    pub const FIRST: Self = Self(1);
    /// The newest version that this build knows. The build also reads and writes every earlier version.
    pub const NEWEST: Self = Self(2);

    /// Runs `work`, which encodes or decodes something, in this version. Returns the result of `work` and, if
    /// a marker failed because it needs a later version, that version.
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> (T, Option<Self>) {
        let _restore = RestoreVersion(CURRENT.replace(self));
        NEEDED.set(None);
        let result = work();
        (result, NEEDED.take())
    }

    /// Whether the version being encoded or decoded is this one or a later one.
    fn is_in_scope(self) -> bool {
        CURRENT.get() >= self
    }

    /// Fails, and records this version as needed, if an earlier version is being encoded or decoded.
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

/// A guard that restores the thread's previous version when [`Version::scope`] ends, even by a panic.
struct RestoreVersion(Version);

impl Drop for RestoreVersion {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

/// Marks a field that was added in version `N`, as `#[serde(with = "Since::<N>")]`. The field's default value
/// must mean the behaviour of earlier versions.
///
/// Decoding an earlier version gives the default. Encoding an earlier version fails unless the field has its
/// default value, so no information is lost silently.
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

/// Marks a field that was added in version `N`, and that an older peer can do without. Never use it in a type
/// that is stored, because it loses information.
///
/// Decoding an earlier version gives the default. Encoding an earlier version drops the value.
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

/// Marks the field of an enum variant or a call that was added in version `N`. Encoding or decoding it in an
/// earlier version fails.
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

/// Marks the field that stores the cluster's format version. The value `N` can be encoded and decoded only in
/// version `N` or later, so a release that does not know `N` cannot apply the log past that entry.
pub(crate) struct ClusterVersionMarker;

impl ClusterVersionMarker {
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
