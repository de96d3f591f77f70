//! Property tests: any text gives either a valid request or an error with a position, and never a panic.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::tests::{JSON, YAML, four_nodes};
use super::tree::{Node, Value};
use super::{Jobspec, json};
use crate::graph::Graph;
use crate::request::Constraint;
use crate::text::ParseError;

static GRAPH: LazyLock<Graph> = LazyLock::new(four_nodes);

/// Fragments that mean something to one of the parsers, or that are likely to trip one.
#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "", "", "", " ", "\t", "\n", "\r", "\0", "\u{feff}", "\u{a0}", "é", "𝄞", "[", "]", "{", "}", "(", ")", "\"",
    "'", "\\", "\\ud800", ",", ";", ":", ": ", "=", "/", "//", "/*", "#", "-", "- ", "+", "^", "|", ">", "&",
    "? ", "&a ", "*a", "<<: ", "!!str ", "---\n", "%", "~", "0", "7", "1e999", "18446744073709551615", "not ",
];

/// A valid text with a few spans replaced by fragments, so that the parser gets far before it meets an error.
fn damaged(text: &'static str) -> impl Strategy<Value = String> {
    prop::collection::vec((any::<Index>(), 0..5usize, select(FRAGMENTS)), 1..5).prop_map(move |edits| {
        let mut text = text.to_owned();
        for (at, length, fragment) in edits {
            let at = text.floor_char_boundary(at.index(text.len() + 1));
            text.replace_range(at..text.floor_char_boundary(at + length), fragment);
        }
        text
    })
}

/// A text made of nothing but fragments.
fn fragments() -> impl Strategy<Value = String> {
    prop::collection::vec(select(FRAGMENTS), 0..16).prop_map(|fragments| fragments.concat())
}

/// Asserts that an error has a position, and that an accepted jobspec is valid.
fn assert_valid_or_located(outcome: Result<Jobspec, ParseError>) {
    match outcome {
        Err(error) => assert!(error.at.is_some(), "{error}"),
        Ok(Jobspec { request, tasks, .. }) => {
            assert!(!request.parts.is_empty() && !tasks.is_empty());
            request.constraint.hosts(&GRAPH).unwrap();
            for (id, part) in (0..).zip(request.parts) {
                assert!(part.parent.is_none_or(|parent| parent < id));
                part.count.check().unwrap();
            }
        }
    }
}

/// Whether berth's tree has the same values as the tree that `serde_json` read.
fn same(node: &Node<'_>, value: &serde_json::Value) -> bool {
    use serde_json::Value as Json;
    match (&node.value, value) {
        (Value::Quoted(text), Json::String(other)) => text == other,
        (Value::Plain(text), _) => serde_json::from_str::<Json>(text).is_ok_and(|read| read == *value),
        (Value::List(items), Json::Array(others)) => {
            items.len() == others.len() && items.iter().zip(others).all(|(item, other)| same(item, other))
        }
        (Value::Map(entries), Json::Object(others)) => others.iter().all(|(key, other)| {
            entries.iter().rfind(|entry| entry.key == *key).is_some_and(|entry| same(&entry.node, other))
        }),
        _ => false,
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(2000))]

    #[test]
    fn jobspecs(text in prop_oneof![damaged(YAML), damaged(JSON), fragments()]) {
        assert_valid_or_located(Jobspec::parse(text.as_bytes()));
        assert_valid_or_located(Jobspec::parse_to_run(text.as_bytes(), &[]).map(|(jobspec, _)| jobspec));
    }

    #[test]
    fn json_reads_as_serde_reads_it(text in damaged(r#"{"a long key": [10, -2.5e3, null, {"b": "c\n\u00e9\\ and more"}]}"#)) {
        if let Ok(value @ serde_json::Value::Object(_)) = serde_json::from_str(&text) {
            let stripped = json::without_comments(&text).unwrap();
            prop_assert!(same(&json::parse(&stripped).unwrap(), &value));
        }
    }

    #[test]
    fn shapes(text in prop_oneof![
        damaged(r#"[node=2+{-x}/slot=[1,3]{"a"}/[core=2-8:2:*;memory{unit:GB}];ssd{with:[{type:a,count:1}]}]"#),
        fragments(),
    ]) {
        assert_valid_or_located(Jobspec::from_shape(&text, Vec::new()));
    }

    #[test]
    fn constraints(text in prop_oneof![damaged("not (odd,^b || -rank:0-2,7) and host:'n[0-3]' c"), fragments()]) {
        if let Ok(constraint) = text.parse::<Constraint>() {
            constraint.hosts(&GRAPH).unwrap();
        }
    }
}
