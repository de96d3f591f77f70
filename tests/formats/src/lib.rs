//! Holds the types that berth stores and sends to what each release recorded of them, in `tests/data/formats`.
//!
//! Each crate lists its own roots in a test, since many of them are private.

mod schema;
mod tracer;

use std::fs;
use std::path::{Path, PathBuf};

use berth_net::codec::Format;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::schema::{Schema, Shape};
use self::tracer::{Choices, Tracer};

pub const FORMAT: Format = Format { name: "sample", version: 1 };

/// A type whose values are stored or sent whole.
pub struct Root {
    name: String,
    sample: fn(&mut Tracer, Choices) -> (Vec<u8>, Shape),
    /// Decodes a value, and encodes it again.
    recode: fn(&[u8]) -> Result<Vec<u8>, String>,
}

impl Root {
    /// The name stands in the recordings, so it never changes.
    pub fn of<T: Serialize + DeserializeOwned>(name: &str) -> Self {
        Self {
            name: name.into(),
            sample: |tracer, choices| {
                let (value, shape) = tracer.sample::<T>(choices).unwrap();
                (FORMAT.encode(&value).unwrap(), shape)
            },
            recode: |bytes| {
                let value = FORMAT.decode::<T>(bytes).map_err(|error| error.to_string())?;
                FORMAT.encode(&value).map_err(|error| error.to_string())
            },
        }
    }

    pub fn stored<T: Serialize + DeserializeOwned>(name: &str) -> Self {
        Self::of::<T>(name)
    }

    /// A call and its reply.
    pub fn call<C, R>(method: &str) -> [Self; 2]
    where
        C: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        [Self::of::<C>(&format!("call {method}")), Self::of::<R>(&format!("reply {method}"))]
    }
}

/// The folder of one version's recordings.
pub fn recordings() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/formats/1")
}

pub fn is_recording() -> bool {
    std::env::var_os("BERTH_RECORD").is_some()
}

/// The schema of some roots, and a line of golden bytes for each root and each variant within them.
fn trace(roots: &[Root]) -> (Schema, String) {
    let mut tracer = Tracer::default();
    let mut golden = String::new();
    for root in roots {
        tracer.untried.push(Choices::new());
        while let Some(choices) = tracer.untried.pop() {
            let (bytes, shape) = (root.sample)(&mut tracer, choices);
            tracer.schema.roots.insert(root.name.clone(), shape);
            golden += &format!("{}: {}\n", root.name, hex::encode(bytes));
        }
    }
    (tracer.schema, golden)
}

/// Checks some roots against the recordings that have this name.
pub fn check(name: &str, roots: impl IntoIterator<Item = Root>) {
    let roots = Vec::from_iter(roots);
    let schema_path = recordings().join(format!("{name}.json"));
    let golden_path = recordings().join(format!("{name}.hex"));
    let (schema, golden) = trace(&roots);
    if is_recording() {
        fs::create_dir_all(recordings()).unwrap();
        fs::write(&schema_path, schema.to_json()).unwrap();
        fs::write(&golden_path, golden).unwrap();
    }
    let recorded: Schema = serde_json::from_slice(&fs::read(schema_path).unwrap()).unwrap();
    schema.check_against(&recorded).unwrap();
    for line in fs::read_to_string(golden_path).unwrap().lines() {
        let (name, bytes) = line.split_once(": ").unwrap();
        let root = roots.iter().find(|root| root.name == name).unwrap();
        let bytes = hex::decode(bytes).unwrap();
        assert_eq!((root.recode)(&bytes), Ok(bytes), "{name}");
    }
}
