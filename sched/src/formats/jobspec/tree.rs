//! The tree that YAML, JSON and shapes are parsed into. Each value has its byte offset, so that a later check
//! can point at it in an error.
//!
//! Scalars stay text until a reader asks for a type. That lets `"4"` be a count, and keeps an argument `1.10`
//! from becoming `1.1`.

use std::borrow::Cow;

use crate::text::{MAX_DEPTH, SyntaxError, spelling};

const MAX_VALUES: usize = 1_000_000;

/// Counts the values of a document while it is parsed, to enforce the limits on size and nesting.
#[derive(Default)]
pub(super) struct Budget {
    values: usize,
}

impl Budget {
    /// Counts one value, at byte offset `at` and nested `depth` deep. Fails if that passes a limit.
    pub(super) fn admit(&mut self, at: usize, depth: usize) -> Result<(), SyntaxError> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(SyntaxError::new(at, format!("a jobspec may have {MAX_VALUES} values")));
        }
        if depth > MAX_DEPTH { Err(SyntaxError::too_deep(at)) } else { Ok(()) }
    }
}

/// A value, and the byte offset at which it starts in the text.
#[derive(Clone, Debug)]
pub(super) struct Node<'a> {
    pub(super) at: usize,
    pub(super) value: Value<'a>,
}

#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    /// A scalar without quotes. Only such a scalar can mean null.
    Plain(Cow<'a, str>),
    Quoted(Cow<'a, str>),
    List(Vec<Node<'a>>),
    Map(Vec<Entry<'a>>),
}

/// One key of a mapping with its value. `at` is the byte offset of the key.
#[derive(Clone, Debug)]
pub(super) struct Entry<'a> {
    pub(super) at: usize,
    pub(super) key: Cow<'a, str>,
    pub(super) node: Node<'a>,
}

impl Entry<'_> {
    pub(super) fn error(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.at, message)
    }

    /// The error for a key that its mapping already has.
    pub(super) fn repeated(&self) -> SyntaxError {
        self.error(format!("`{}` is given twice; keep one", self.key))
    }
}

/// The result of looking up one expected key in a mapping.
#[derive(Clone, Copy)]
pub(super) struct Field<'t> {
    pub(super) name: &'static str,
    /// The key's value, or `None` if the mapping lacks the key.
    pub(super) node: Option<&'t Node<'t>>,
    /// The mapping itself, where the error for a missing key points.
    mapping: &'t Node<'t>,
}

impl<'t> Field<'t> {
    pub(super) fn required(self) -> Result<&'t Node<'t>, SyntaxError> {
        self.node.ok_or_else(|| self.mapping.error(format!("missing field `{}`", self.name)))
    }

    /// The value, or `None` if the key is missing or its value is null.
    pub(super) fn given(self) -> Option<&'t Node<'t>> {
        self.node.filter(|node| !node.is_null())
    }

    /// The value as a string, or `None` if the key is missing or its value is null.
    pub(super) fn text(self) -> Result<Option<&'t str>, SyntaxError> {
        self.given().map(|node| node.text(self.name)).transpose()
    }
}

impl<'t> Node<'t> {
    pub(super) fn error(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.at, message)
    }

    /// Gives an error message the position of this value.
    pub(super) fn locate<T>(&self, result: Result<T, String>) -> Result<T, SyntaxError> {
        result.map_err(|why| self.error(why))
    }

    /// The error for a value of the wrong type: "`name` must be `wanted`, not" what was found.
    pub(super) fn expected(&self, name: &str, wanted: &str) -> SyntaxError {
        let found = match &self.value {
            _ if self.is_null() => "empty".into(),
            Value::Plain(text) | Value::Quoted(text) => format!("`{text}`"),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        // A key is quoted in the message, but a phrase such as "a task" is not.
        let quote = if name.contains(' ') { "" } else { "`" };
        self.error(format!("{quote}{name}{quote} must be {wanted}, not {found}"))
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(&self.value, Value::Plain(text) if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }

    /// The text of a scalar, or `None` for a list, a mapping or a value that was left out.
    pub(super) fn scalar(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) if text.is_empty() => None,
            Value::Plain(text) | Value::Quoted(text) => Some(text),
            Value::List(_) | Value::Map(_) => None,
        }
    }

    pub(super) fn text(&self, name: &str) -> Result<&str, SyntaxError> {
        self.scalar().ok_or_else(|| self.expected(name, "a string"))
    }

    pub(super) fn boolean(&self, name: &str) -> Result<bool, SyntaxError> {
        let text = self.scalar().unwrap_or_default().trim();
        let among = |words: [&str; 3]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
        if among(["true", "yes", "on"]) {
            Ok(true)
        } else if among(["false", "no", "off"]) {
            Ok(false)
        } else {
            Err(self.expected(name, "`true` or `false`"))
        }
    }

    /// The value as a whole number, if it is one. This accepts `4.0` and `1e3`, but not `010`, which is 8 to
    /// some YAML readers and 10 to others.
    pub(super) fn as_whole(&self) -> Option<u64> {
        let text = self.scalar()?.trim();
        if matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]) {
            return None;
        }
        let exact = |number: &f64| number.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(number);
        text.parse().ok().or_else(|| text.parse().ok().filter(exact).map(|number| number as u64))
    }

    pub(super) fn whole(&self, name: &str) -> Result<u64, SyntaxError> {
        let number = self.as_whole().filter(|&number| number > 0);
        number.ok_or_else(|| self.expected(name, "a whole number of at least 1"))
    }

    pub(super) fn list(&self, name: &str) -> Result<&[Node<'t>], SyntaxError> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.expected(name, "a list")),
        }
    }

    pub(super) fn entries(&self, name: &str) -> Result<&[Entry<'t>], SyntaxError> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ => Err(self.expected(name, "a mapping")),
        }
    }

    /// Looks up `keys` in this mapping, and fails if it has any other key. `name` names the mapping in
    /// errors.
    pub(super) fn fields<const N: usize>(
        &'t self,
        name: &str,
        keys: [&'static str; N],
    ) -> Result<[Field<'t>; N], SyntaxError> {
        self.look_up(name, keys, |entry| Err(entry.error(spelling::unknown_word("field", &entry.key, &keys))))
    }

    /// Looks up `keys` in this mapping, and passes each other entry to `other`. A key that looks like a
    /// misspelling of one of `keys` is still an error.
    pub(super) fn open_fields<const N: usize>(
        &'t self,
        name: &str,
        keys: [&'static str; N],
        mut other: impl FnMut(&Entry<'t>),
    ) -> Result<[Field<'t>; N], SyntaxError> {
        self.look_up(name, keys, |entry| {
            if spelling::closest(&entry.key, &keys).is_some() {
                return Err(entry.error(spelling::unknown_word("field", &entry.key, &keys)));
            }
            other(entry);
            Ok(())
        })
    }

    /// Looks up `keys` in this mapping, calls `other` for each other entry, and fails if one of `keys` is
    /// repeated.
    fn look_up<const N: usize>(
        &'t self,
        name: &str,
        keys: [&'static str; N],
        mut other: impl FnMut(&Entry<'t>) -> Result<(), SyntaxError>,
    ) -> Result<[Field<'t>; N], SyntaxError> {
        let mut fields = keys.map(|name| Field { name, node: None, mapping: self });
        for entry in self.entries(name)? {
            match fields.iter_mut().find(|field| field.name == entry.key) {
                Some(Field { node: Some(_), .. }) => return Err(entry.repeated()),
                Some(field) => field.node = Some(&entry.node),
                None => other(entry)?,
            }
        }
        Ok(fields)
    }
}
