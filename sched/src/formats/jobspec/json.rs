//! Parses a JSON jobspec, which may have comments and trailing commas, into a tree of [`Node`]s.
//!
//! `json-strip-comments` blanks out the comments and trailing commas, and `jsonc-parser`, which does not know
//! `#` comments, parses the result. Both keep byte offsets, which `serde_json` does not.

use std::borrow::Cow;

use jsonc_parser::ast::{self, ObjectPropName};
use jsonc_parser::common::Ranged;
use jsonc_parser::errors::{ParseError, ParseErrorKind};
use jsonc_parser::tokens::Token;
use jsonc_parser::{CollectOptions, ParseOptions, ParseStringErrorKind, Scanner, ScannerOptions};

use super::tree::{Budget, Entry, Node, Value};
use crate::text::SyntaxError;

/// Turns off the JSON5 extensions that could hide a typing error. Numbers stay text until a reader needs
/// their value, so forms such as `1.` and `0x10` are let through and judged there.
const OPTIONS: ParseOptions = ParseOptions {
    allow_comments: false,
    allow_trailing_commas: false,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_extended_string_escapes: false,
    allow_unary_plus_numbers: false,
    allow_non_finite_numbers: false,
    allow_hexadecimal_numbers: true,
    allow_bare_decimal_point_numbers: true,
};

/// If the text is JSON, returns a copy with spaces in place of its comments and trailing commas, so that byte
/// offsets are unchanged. Text is JSON if its first character outside comments is `{`.
pub(super) fn without_comments(text: &str) -> Option<String> {
    // The library ends a line comment only at LF, but lines may also end in CR alone.
    let mut stripped = text.replace('\r', "\n");
    if json_strip_comments::strip(&mut stripped).is_err() {
        // The library blanked a `/` that starts no comment, and stopped there without giving the position.
        // Put that `/` back, for the parser to report.
        let was_blanked = |(old, new): (u8, u8)| old == b'/' && new == b' ';
        let at = text.bytes().zip(stripped.bytes()).rposition(was_blanked)?;
        stripped.replace_range(at..=at, "/");
    }
    if stripped.trim_ascii_start().starts_with('{') { Some(stripped) } else { None }
}

/// Parses the text that [`without_comments`] returned.
pub(super) fn parse(text: &str) -> Result<Node<'_>, SyntaxError> {
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &OPTIONS);
    let root = parsed.map_err(|error| explain(&error, text, 0))?.value;
    let root = root.ok_or_else(|| SyntaxError::new(0, "the jobspec is empty"))?;
    convert(root, 1, &mut Budget::default())
}

/// Reads the JSON string whose opening quote is at byte `at`, and moves `at` past the closing quote.
pub(super) fn string<'a>(text: &'a str, at: &mut usize) -> Result<Cow<'a, str>, SyntaxError> {
    let options = ScannerOptions { allow_extended_string_escapes: false, ..ScannerOptions::default() };
    let mut scanner = Scanner::new(&text[*at..], &options);
    let token = scanner.scan().map_err(|error| explain(&error, text, *at))?;
    let Some(Token::String(string)) = token else {
        return Err(SyntaxError::new(*at, "expected a string in double quotes"));
    };
    *at += scanner.token_end();
    Ok(string)
}

/// Converts the library's tree into the tree that YAML also gives, and enforces the limits on size and depth.
fn convert<'a>(json: ast::Value<'a>, depth: usize, budget: &mut Budget) -> Result<Node<'a>, SyntaxError> {
    let at = json.start();
    budget.admit(at, depth)?;
    let value = match json {
        ast::Value::StringLit(string) => Value::Quoted(string.value),
        ast::Value::NumberLit(number) => Value::Plain(number.value.into()),
        ast::Value::BooleanLit(boolean) => Value::Plain(if boolean.value { "true" } else { "false" }.into()),
        ast::Value::NullKeyword(_) => Value::Plain("null".into()),
        ast::Value::Array(array) => {
            let mut items = Vec::with_capacity(array.elements.len());
            for element in array.elements {
                items.push(convert(element, depth + 1, budget)?);
            }
            Value::List(items)
        }
        ast::Value::Object(object) => {
            let mut entries = Vec::with_capacity(object.properties.len());
            for property in object.properties {
                let at = property.name.start();
                let key = match property.name {
                    ObjectPropName::String(string) => string.value,
                    ObjectPropName::Word(word) => word.value.into(),
                };
                entries.push(Entry { at, key, node: convert(property.value, depth + 1, budget)? });
            }
            Value::Map(entries)
        }
    };
    Ok(Node { at, value })
}

/// Words the library's error for a user. The library was given `text` from byte `start` on.
fn explain(error: &ParseError, text: &str, start: usize) -> SyntaxError {
    let mut at = start + error.range().start;
    let message = match error.kind() {
        ParseErrorKind::NestingDepthExceeded => return SyntaxError::too_deep(at),
        ParseErrorKind::UnterminatedArray => "`[` is never closed",
        ParseErrorKind::UnterminatedObject => "`{` is never closed",
        ParseErrorKind::String(ParseStringErrorKind::UnterminatedStringLiteral) => "`\"` is never closed",
        ParseErrorKind::String(ParseStringErrorKind::UnexpectedControlCharacter) => {
            if text[at..].starts_with('\n') {
                "`\"` is never closed"
            } else {
                r"a string cannot contain a control character; write a tab as `\t`"
            }
        }
        ParseErrorKind::String(_) => r"this string has a bad escape; write a backslash as `\\`",
        ParseErrorKind::MultipleRootJsonValues => "there is more after the jobspec's closing `}`",
        ParseErrorKind::ExpectedColonAfterObjectKey => "expected `:`",
        ParseErrorKind::ExpectedComma => {
            // The library points at the end of the previous value. Point at what was found instead.
            at = text.len() - text[at..].trim_start().len();
            "expected `,` or a closing bracket"
        }
        ParseErrorKind::ExpectedStringObjectProperty => {
            "expected a key in double quotes; if this is YAML, put a line with `---` before the first `{`"
        }
        ParseErrorKind::UnexpectedWord | ParseErrorKind::SingleQuotedStringsNotAllowed => {
            "expected a value; a string needs double quotes"
        }
        other => return SyntaxError::new(at, format!("bad JSON: {}", other.to_string().to_lowercase())),
    };
    SyntaxError::new(at, message)
}
