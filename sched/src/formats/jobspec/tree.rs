//! A document as written, with the place of every value, so that any later check can point at one.
//!
//! Scalars stay text until a reader says what it wants: `"4"` is a count, and `1.10` an argument.

use std::borrow::Cow;

use crate::text::{MAX_DEPTH, SyntaxError, spelling};

const MAX_VALUES: usize = 1_000_000;

/// Holds a document to the limits on size and nesting while it is read.
#[derive(Default)]
pub(super) struct Budget {
    values: usize,
}

impl Budget {
    pub(super) fn admit(&mut self, at: usize, depth: usize) -> Result<(), SyntaxError> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(SyntaxError::new(at, format!("a jobspec may have {MAX_VALUES} values")));
        }
        if depth > MAX_DEPTH { Err(SyntaxError::too_deep(at)) } else { Ok(()) }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node<'a> {
    pub(super) at: usize,
    pub(super) value: Value<'a>,
}

#[derive(Clone, Debug)]
pub(super) enum Value<'a> {
    /// Written without quotes, so it may spell null.
    Plain(Cow<'a, str>),
    Quoted(Cow<'a, str>),
    List(Vec<Node<'a>>),
    Map(Vec<Entry<'a>>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry<'a> {
    pub(super) at: usize,
    pub(super) key: Cow<'a, str>,
    pub(super) node: Node<'a>,
}

impl Entry<'_> {
    pub(super) fn mistake(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.at, message)
    }

    pub(super) fn repeated(&self) -> SyntaxError {
        self.mistake(format!("`{}` is given twice; keep one", self.key))
    }
}

/// A key that a mapping may have.
#[derive(Clone, Copy)]
pub(super) struct Field<'t> {
    pub(super) name: &'static str,
    pub(super) node: Option<&'t Node<'t>>,
    owner: &'t Node<'t>,
}

impl<'t> Field<'t> {
    pub(super) fn required(self) -> Result<&'t Node<'t>, SyntaxError> {
        self.node.ok_or_else(|| self.owner.mistake(format!("missing field `{}`", self.name)))
    }

    /// Null counts as left out.
    pub(super) fn given(self) -> Option<&'t Node<'t>> {
        self.node.filter(|node| !node.is_null())
    }

    pub(super) fn text(self) -> Result<Option<&'t str>, SyntaxError> {
        self.given().map(|node| node.text(self.name)).transpose()
    }
}

impl<'t> Node<'t> {
    pub(super) fn mistake(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.at, message)
    }

    pub(super) fn locate<T>(&self, result: Result<T, String>) -> Result<T, SyntaxError> {
        result.map_err(|why| self.mistake(why))
    }

    pub(super) fn expected(&self, name: &str, wanted: &str) -> SyntaxError {
        let found = match &self.value {
            _ if self.is_null() => "empty".into(),
            Value::Plain(text) | Value::Quoted(text) => format!("`{text}`"),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a mapping".into(),
        };
        // A name is a key, or a phrase such as "a task".
        let quote = if name.contains(' ') { "" } else { "`" };
        self.mistake(format!("{quote}{name}{quote} must be {wanted}, not {found}"))
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(&self.value, Value::Plain(text) if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }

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
        match (among(["true", "yes", "on"]), among(["false", "no", "off"])) {
            (false, false) => Err(self.expected(name, "`true` or `false`")),
            (value, _) => Ok(value),
        }
    }

    /// Also reads `4.0` and `1e3`, but not `010`, which is 8 to some YAML readers and 10 to others.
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

    /// The fields of a mapping that may have no others.
    pub(super) fn fields<const N: usize>(
        &'t self,
        name: &str,
        keys: [&'static str; N],
    ) -> Result<[Field<'t>; N], SyntaxError> {
        self.sort(name, keys, |entry| Err(entry.mistake(spelling::unknown("field", &entry.key, &keys))))
    }

    /// The fields of a mapping whose other keys go to `other`, unless they look like slips.
    pub(super) fn open_fields<const N: usize>(
        &'t self,
        name: &str,
        keys: [&'static str; N],
        mut other: impl FnMut(&Entry<'t>),
    ) -> Result<[Field<'t>; N], SyntaxError> {
        self.sort(name, keys, |entry| {
            if spelling::meant(&entry.key, &keys).is_some() {
                return Err(entry.mistake(spelling::unknown("field", &entry.key, &keys)));
            }
            other(entry);
            Ok(())
        })
    }

    fn sort<const N: usize>(
        &'t self,
        name: &str,
        keys: [&'static str; N],
        mut other: impl FnMut(&Entry<'t>) -> Result<(), SyntaxError>,
    ) -> Result<[Field<'t>; N], SyntaxError> {
        let mut fields = keys.map(|name| Field { name, node: None, owner: self });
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
