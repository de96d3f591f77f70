//! JSON, with comments and trailing commas. Not `serde_json`, which has neither and keeps no positions.

use std::borrow::Cow;

use super::tree::{Budget, Entry, Value};
use super::{Node, yaml};
use crate::text::SyntaxError;

/// Reads JSON, or else YAML.
pub(super) fn parse_or_yaml(text: &str) -> Result<Node<'_>, SyntaxError> {
    let mut parser = Parser { text, at: 0, budget: Budget::default(), slashes: false };
    parser.skip()?;
    if !text[parser.at..].starts_with('{') {
        return yaml::parse(text);
    }
    let quoted_keys = text[parser.at + 1..].trim_start().starts_with('"');
    match parser.document() {
        // YAML would take such comments for values.
        Err(mistake) if parser.slashes => Err(mistake),
        // YAML's flow style also starts with a brace.
        Err(mistake) => yaml::parse(text).map_err(|other| if quoted_keys { mistake } else { other }),
        document => document,
    }
}

/// Reads the string whose opening quote is at `at`, and moves past it.
pub(super) fn string<'a>(text: &'a str, at: &mut usize) -> Result<Cow<'a, str>, SyntaxError> {
    let start = *at;
    let bytes = text.as_bytes();
    let mut end = start + 1;
    let mut escaped = false;
    loop {
        match bytes.get(end) {
            Some(b'"') => break,
            Some(b'\\') => (end, escaped) = (end + 2, true),
            None | Some(b'\n') => return Err(SyntaxError::new(start, "`\"` is never closed")),
            Some(_) => end += 1,
        }
    }
    *at = end + 1;
    if !escaped {
        return Ok(Cow::Borrowed(&text[start + 1..end]));
    }
    serde_json::from_str(&text[start..=end].replace('\t', "\\t"))
        .map(Cow::Owned)
        .map_err(|_| SyntaxError::new(start, r"this string has a bad escape; write a backslash as `\\`"))
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    budget: Budget,
    /// Whether there was a `//` or `/* */` comment.
    slashes: bool,
}

impl<'a> Parser<'a> {
    fn document(&mut self) -> Result<Node<'a>, SyntaxError> {
        let node = self.node(1)?;
        match self.skip()? {
            None => Ok(node),
            Some(_) => Err(SyntaxError::new(self.at, "there is more after the jobspec's closing `}`")),
        }
    }

    /// Moves past spaces and comments, to the byte that it returns.
    #[inline]
    fn skip(&mut self) -> Result<Option<u8>, SyntaxError> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\n' | b'\r') => self.at += 1,
                Some(b'#' | b'/') if self.skip_comment()? => {}
                next => return Ok(next.copied()),
            }
        }
    }

    /// Tells whether there was one.
    #[cold]
    fn skip_comment(&mut self) -> Result<bool, SyntaxError> {
        match &self.text.as_bytes()[self.at..] {
            rest @ ([b'#', ..] | [b'/', b'/', ..]) => {
                self.slashes |= rest[0] == b'/';
                self.at += rest.iter().take_while(|byte| !matches!(byte, b'\n' | b'\r')).count();
            }
            [b'/', b'*', ..] => {
                self.slashes = true;
                let length = self.text[self.at + 2..].find("*/");
                self.at += length.ok_or_else(|| SyntaxError::new(self.at, "`/*` is never closed"))? + 4;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The next byte inside the bracket at `open`.
    #[inline]
    fn inside(&mut self, open: usize) -> Result<u8, SyntaxError> {
        let next = self.skip()?;
        next.ok_or_else(|| SyntaxError::new(open, format!("`{}` is never closed", &self.text[open..=open])))
    }

    fn node(&mut self, depth: usize) -> Result<Node<'a>, SyntaxError> {
        let at = self.at;
        self.budget.admit(at, depth)?;
        let value = match self.text.as_bytes().get(at) {
            Some(b'"') => Value::Quoted(string(self.text, &mut self.at)?),
            Some(b'[') => Value::List(self.items(b']', |parser| parser.node(depth + 1))?),
            Some(b'{') => Value::Map(self.items(b'}', |parser| parser.entry(at, depth + 1))?),
            _ => Value::Plain(self.literal()?.into()),
        };
        Ok(Node { at, value })
    }

    fn items<T>(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<T, SyntaxError>,
    ) -> Result<Vec<T>, SyntaxError> {
        let open = self.at;
        let mut items = Vec::new();
        self.at += 1;
        while self.inside(open)? != close {
            items.push(item(self)?);
            match self.inside(open)? {
                b',' => self.at += 1,
                next if next == close => break,
                _ => {
                    return Err(SyntaxError::new(
                        self.at,
                        format!("expected `,` or `{}`", char::from(close)),
                    ));
                }
            }
        }
        self.at += 1;
        Ok(items)
    }

    fn entry(&mut self, open: usize, depth: usize) -> Result<Entry<'a>, SyntaxError> {
        let at = self.at;
        if self.inside(open)? != b'"' {
            return Err(SyntaxError::new(at, "expected a key in double quotes"));
        }
        let key = string(self.text, &mut self.at)?;
        if self.inside(open)? != b':' {
            return Err(SyntaxError::new(self.at, "expected `:`"));
        }
        self.at += 1;
        self.inside(open)?;
        Ok(Entry { at, key, node: self.node(depth)? })
    }

    fn literal(&mut self) -> Result<&'a str, SyntaxError> {
        let rest = &self.text[self.at..];
        let part = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
        let word = &rest[..rest.bytes().take_while(part).count()];
        if !matches!(word.as_bytes(), b"true" | b"false" | b"null" | [b'0'..=b'9' | b'-', ..]) {
            return Err(SyntaxError::new(self.at, "expected a value; a string needs double quotes"));
        }
        self.at += word.len();
        Ok(word)
    }
}
