//! The ids by which edges name vertices: any strings, but nearly always small numbers.

use std::collections::HashMap;

use crate::formats::graph::json::Json;
use crate::formats::graph::{MAX_RESOURCES, json, too_many_resources};
use crate::text::ParseError;

/// Keys from here up stand for interned text.
const FIRST_NAME: u32 = 1 << 31;
const MAX_NAME_BYTES: usize = 2 << 30;
const UNDEFINED: u32 = u32::MAX;
/// How far a number may run ahead of the count of vertices and still get a place in the table.
const SLACK: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u32);

impl Key {
    pub(super) fn number(self) -> Option<u32> {
        (self.0 < FIRST_NAME).then_some(self.0)
    }
}

#[derive(Default)]
pub(super) struct Keys {
    names: HashMap<Box<[u8]>, Key>,
    name_bytes: usize,
    /// Positions by number, by interned name, and for the numbers too large for a table.
    numbered: Vec<u32>,
    named: Vec<u32>,
    sparse: HashMap<Key, u32>,
}

impl Keys {
    #[inline(always)]
    pub(super) fn read(&mut self, json: &mut Json<'_>) -> Result<Key, ParseError> {
        json.usual_number().map_or_else(|| self.read_any(json), |number| Ok(Key(number)))
    }

    fn read_any(&mut self, json: &mut Json<'_>) -> Result<Key, ParseError> {
        let text = json.scalar()?;
        match json::digits(text) {
            // "07" and "7" are different ids.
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

    /// False if the key is taken.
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

    pub(super) fn show(&self, key: Key) -> String {
        let name = self.names.iter().find(|(_, known)| **known == key);
        name.map_or_else(|| key.0.to_string(), |(name, _)| format!("{:.80}", String::from_utf8_lossy(name)))
    }
}
