//! The ids by which JGF edges refer to vertices, and the table from each id to its vertex. An id may be any
//! string, but is nearly always a small number, so numbers are looked up in an array.

use std::collections::HashMap;

use crate::formats::graph::json::Json;
use crate::formats::graph::{MAX_RESOURCES, json, too_many_resources};
use crate::text::ParseError;

/// A [`Key`] below this value is the id's own number. Keys from this value up stand for ids that are other
/// text.
const FIRST_NAME: u32 = 1 << 31;
const MAX_NAME_BYTES: usize = 2 << 30;
/// Marks an entry of a table that no vertex has defined.
const UNDEFINED: u32 = u32::MAX;
/// A numeric id goes in the array if it is below this plus twice the number of vertices so far. Larger ids go
/// in a hash map, so that one huge id cannot make the array huge.
const SLACK: usize = 1 << 20;

/// A vertex id in four bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u32);

impl Key {
    /// The id as a number, or `None` if the id is stored as text.
    pub(super) fn number(self) -> Option<u32> {
        (self.0 < FIRST_NAME).then_some(self.0)
    }
}

/// Maps each vertex id to the position of its vertex in the graph builder.
#[derive(Default)]
pub(super) struct Keys {
    /// The key of each id that is stored as text.
    names: HashMap<Box<[u8]>, Key>,
    name_bytes: usize,
    /// The position for each small numeric id, indexed by the number.
    numbered: Vec<u32>,
    /// The position for each text id, indexed by its key minus [`FIRST_NAME`].
    named: Vec<u32>,
    /// The position for each numeric id that is too large for `numbered`.
    sparse: HashMap<Key, u32>,
}

impl Keys {
    /// Reads a vertex id, which need not be defined yet.
    #[inline(always)]
    pub(super) fn read(&mut self, json: &mut Json<'_>) -> Result<Key, ParseError> {
        json.fast_number().map_or_else(|| self.read_any(json), |number| Ok(Key(number)))
    }

    fn read_any(&mut self, json: &mut Json<'_>) -> Result<Key, ParseError> {
        let text = json.scalar()?;
        match json::digits(text) {
            // An id with a leading zero is stored as text, because "07" and "7" are different ids.
            Some(number) if number < FIRST_NAME.into() && (text[0] != b'0' || text.len() == 1) => {
                Ok(Key(number as u32))
            }
            _ => Ok(self.intern(text)?),
        }
    }

    fn intern(&mut self, text: &[u8]) -> Result<Key, String> {
        if let Some(&key) = self.names.get(text) {
            return Ok(key);
        }
        if self.named.len() == MAX_RESOURCES as usize {
            return Err(too_many_resources());
        }
        self.name_bytes += text.len();
        if self.name_bytes > MAX_NAME_BYTES {
            return Err(format!("a graph's vertex ids may take {} GiB", MAX_NAME_BYTES >> 30));
        }
        let key = Key(FIRST_NAME + self.named.len() as u32);
        self.names.insert(text.into(), key);
        self.named.push(UNDEFINED);
        Ok(key)
    }

    /// Records the position of the vertex that has this id. Returns false if another vertex already has the
    /// id.
    pub(super) fn define(&mut self, key: Key, position: u32) -> bool {
        if self.position(key).is_some() {
            return false;
        }
        match key.number().map(|number| number as usize) {
            None => self.named[(key.0 - FIRST_NAME) as usize] = position,
            Some(number) if number < SLACK + 2 * position as usize => {
                self.numbered.resize(self.numbered.len().max(number + 1), UNDEFINED);
                self.numbered[number] = position;
            }
            Some(_) => _ = self.sparse.insert(key, position),
        }
        true
    }

    #[inline]
    pub(super) fn position(&self, key: Key) -> Option<u32> {
        let listed = match key.number() {
            Some(number) => self.numbered.get(number as usize),
            None => self.named.get((key.0 - FIRST_NAME) as usize),
        };
        listed.filter(|&&position| position != UNDEFINED).or_else(|| self.sparse.get(&key)).copied()
    }

    /// The id as the file has it, for an error message. A long id is cut short.
    pub(super) fn show(&self, key: Key) -> String {
        let name = self.names.iter().find(|(_, known)| **known == key);
        name.map_or_else(|| key.0.to_string(), |(name, _)| format!("{:.80}", String::from_utf8_lossy(name)))
    }
}
