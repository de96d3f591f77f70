//! Splits one line of a scenario into words, and checks that the command uses them all.

use std::fmt::Display;

use crate::testing::pairs;

/// The words of a line that have not been used yet. Each method removes the words that it returns.
pub(super) struct Args<'a>(Vec<&'a str>);

impl<'a> Args<'a> {
    pub(super) fn new(line: &'a str) -> Self {
        Self(line.split_whitespace().collect())
    }

    /// Takes the next word. `what` describes the word for the error if there is none.
    pub(super) fn word(&mut self, what: &str) -> Result<&'a str, String> {
        if self.0.is_empty() {
            return Err(format!("{what} is missing"));
        }
        Ok(self.0.remove(0))
    }

    /// Takes all the remaining words.
    pub(super) fn words(&mut self) -> Vec<&'a str> {
        std::mem::take(&mut self.0)
    }

    /// Takes all the remaining words as `key=value` pairs.
    pub(super) fn pairs(&mut self) -> Vec<(String, String)> {
        pairs(&self.words().join(" "))
    }

    /// Takes the bare word `name`, and returns whether it was there.
    pub(super) fn flag(&mut self, name: &str) -> bool {
        self.0.extract_if(.., |word| *word == name).next().is_some()
    }

    /// Takes `key=value` and parses the value. Returns `None` if the line does not have the key.
    pub(super) fn optional<T, E: Display>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        let prefix = format!("{key}=");
        let Some(word) = self.0.extract_if(.., |word| word.starts_with(&prefix)).next() else {
            return Ok(None);
        };
        parse(&word[prefix.len()..]).map(Some).map_err(|error| format!("`{word}`: {error}"))
    }

    /// Takes `key=value` and parses the value. Fails if the line does not have the key.
    pub(super) fn required<T, E: Display>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, String> {
        self.optional(key, parse)?.ok_or_else(|| format!("`{key}=` is missing"))
    }

    /// Fails if the command has left a word unused.
    pub(super) fn finish(self) -> Result<(), String> {
        match self.0.first() {
            Some(word) => Err(format!("unknown argument `{word}`")),
            None => Ok(()),
        }
    }
}
