//! Checks that the types which berth stores and sends are still encoded as each release recorded them in
//! `tests/data/formats`.
//!
//! A *root* is a type that is stored or sent whole. Each crate lists its own roots in a test, since many of
//! them are private.

mod schema;
mod tracer;

use std::fs;
use std::path::{Path, PathBuf};

use berth_net::codec::{CodecError, Format};
use berth_sched::version::Version;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::schema::{Schema, Shape};
use self::tracer::{Choices, Tracer};

pub const FORMAT: Format = Format::new("sample");
/// The newest format version of the last release. Its recordings and all earlier ones never change.
const RELEASED: Version = Version(1);

/// A sample value that the tracer has made up: its encoded bytes, and their layout.
type Sample = (Vec<u8>, Shape);

/// A type whose values are stored or sent whole.
pub struct Root {
    name: String,
    is_stored: bool,
    /// Makes up a value and encodes it in a format version. Returns `None` if the value would need a later
    /// version.
    sample: fn(&mut Tracer, Choices, Version) -> Option<Sample>,
    /// Decodes a value, and encodes it again in a version.
    recode: fn(&[u8], Version) -> Result<Vec<u8>, CodecError>,
}

impl Root {
    /// A root for the type `T`. The recordings refer to it by `name`, so that name must never change.
    pub fn of<T: Serialize + DeserializeOwned>(name: &str) -> Self {
        Self {
            name: name.into(),
            is_stored: false,
            sample: |tracer, choices, version| match version.scope(|| tracer.sample::<T>(choices)) {
                (Err(_), Some(_)) => None,
                (sampled, _) => {
                    let (value, shape) = sampled.unwrap();
                    Some((FORMAT.at(version).encode(&value).unwrap(), shape))
                }
            },
            recode: |bytes, version| FORMAT.at(version).encode(&FORMAT.decode::<T>(bytes)?),
        }
    }

    /// A root that is stored on disk, and so must lose no data in any format version that it can be written
    /// in.
    pub fn stored<T: Serialize + DeserializeOwned>(name: &str) -> Self {
        Self { is_stored: true, ..Self::of::<T>(name) }
    }

    /// The two roots of a call: its arguments and its reply.
    pub fn call<C, R>(method: &str) -> [Self; 2]
    where
        C: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        [Self::of::<C>(&format!("call {method}")), Self::of::<R>(&format!("reply {method}"))]
    }
}

/// Every version, from the first to the newest.
pub fn versions() -> impl Iterator<Item = Version> {
    (Version::FIRST.0..=Version::NEWEST.0).map(Version)
}

pub fn released_versions() -> impl Iterator<Item = Version> {
    versions().filter(|version| *version <= RELEASED)
}

/// The folder of one version's recordings.
pub fn recordings(version: Version) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../data/formats/{version}"))
}

/// The folder to record the newest version in, if `BERTH_RECORD` asks for that.
pub fn recording_folder() -> Option<PathBuf> {
    std::env::var_os("BERTH_RECORD")?;
    assert!(Version::NEWEST > RELEASED, "version {RELEASED} is released, so a change needs the next one");
    fs::create_dir_all(recordings(Version::NEWEST)).unwrap();
    Some(recordings(Version::NEWEST))
}

/// Returns the layout of some roots in a format version, and sample bytes for each root and each enum variant
/// within them.
fn trace<'a>(
    roots: impl IntoIterator<Item = &'a Root>,
    version: Version,
) -> (Schema, Vec<(&'a Root, Vec<u8>)>) {
    let mut tracer = Tracer::default();
    let mut samples = Vec::new();
    for root in roots {
        tracer.untried.push(Choices::new());
        while let Some(choices) = tracer.untried.pop() {
            let Some((bytes, shape)) = (root.sample)(&mut tracer, choices, version) else { continue };
            tracer.schema.roots.insert(root.name.clone(), shape);
            samples.push((root, bytes));
        }
    }
    (tracer.schema, samples)
}

/// Checks some roots against the recordings that have this name.
pub fn check(name: &str, roots: impl IntoIterator<Item = Root>) {
    let roots = Vec::from_iter(roots);
    let (schema, samples) = trace(&roots, Version::NEWEST);
    if let Some(folder) = recording_folder() {
        let lines = samples.iter().map(|(root, bytes)| format!("{}: {}\n", root.name, hex::encode(bytes)));
        fs::write(folder.join(format!("{name}.json")), schema.to_json()).unwrap();
        fs::write(folder.join(format!("{name}.hex")), String::from_iter(lines)).unwrap();
    }
    for version in released_versions() {
        check_version(name, &roots, version);
    }
    check_nothing_is_dropped(&roots);
}

fn check_version(name: &str, roots: &[Root], version: Version) {
    let read =
        |extension| fs::read_to_string(recordings(version).join(format!("{name}.{extension}"))).unwrap();
    let recorded: Schema = serde_json::from_str(&read("json")).unwrap();
    let (schema, _) = trace(roots, version);
    if let Err(difference) = schema.check_against(&recorded) {
        panic!("format version {version} has changed: {difference}; see docs/contributing.md");
    }
    for line in read("hex").lines() {
        let (name, bytes) = line.split_once(": ").unwrap();
        let root = roots.iter().find(|root| root.name == name).unwrap();
        let bytes = hex::decode(bytes).unwrap();
        assert_eq!((root.recode)(&bytes, version), Ok(bytes), "{name}");
    }
}

/// Checks that a stored value which an older format version can write at all is read back unchanged. A field
/// marked `ShownSince` would fail this, because older versions drop its value.
fn check_nothing_is_dropped(roots: &[Root]) {
    let (_, samples) = trace(roots.iter().filter(|root| root.is_stored), Version::NEWEST);
    for (root, bytes) in samples {
        for version in versions() {
            let Ok(older) = (root.recode)(&bytes, version) else { continue };
            let back = (root.recode)(&older, Version::NEWEST);
            assert_eq!(back.as_ref(), Ok(&bytes), "version {version} drops some of a stored `{}`", root.name);
        }
    }
}
