//! Whatever is typed, a reader answers with a sound request or a mistake that has a place.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::tests::{JSON, YAML, four_nodes};
use super::tree::Value;
use super::{Jobspec, Node, json};
use crate::graph::Graph;
use crate::request::Constraint;
use crate::text::ParseError;

static GRAPH: LazyLock<Graph> = LazyLock::new(four_nodes);

#[rustfmt::skip]
const SCRAPS: &[&str] = &[
    "", "", "", " ", "\t", "\n", "\r", "\0", "\u{feff}", "\u{a0}", "é", "𝄞", "[", "]", "{", "}", "(", ")", "\"",
    "'", "\\", "\\ud800", ",", ";", ":", ": ", "=", "/", "//", "/*", "#", "-", "- ", "+", "^", "|", ">", "&",
    "? ", "&a ", "*a", "<<: ", "!!str ", "---\n", "%", "~", "0", "7", "1e999", "18446744073709551615", "not ",
];

/// A good text with a few stretches replaced, so that the reader gets far before it meets the damage.
fn damaged(text: &'static str) -> impl Strategy<Value = String> {
    prop::collection::vec((any::<Index>(), 0..5usize, select(SCRAPS)), 1..5).prop_map(move |edits| {
        let mut text = text.to_owned();
        for (at, length, scrap) in edits {
            let at = text.floor_char_boundary(at.index(text.len() + 1));
            text.replace_range(at..text.floor_char_boundary(at + length), scrap);
        }
        text
    })
}

fn scraps() -> impl Strategy<Value = String> {
    prop::collection::vec(select(SCRAPS), 0..16).prop_map(|scraps| scraps.concat())
}

fn audit(outcome: Result<Jobspec, ParseError>) {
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
    fn jobspecs(text in prop_oneof![damaged(YAML), damaged(JSON), scraps()]) {
        audit(Jobspec::parse(text.as_bytes()));
        audit(Jobspec::parse_to_run(text.as_bytes(), &[]).map(|(jobspec, _)| jobspec));
    }

    #[test]
    fn json_reads_as_serde_reads_it(text in damaged(r#"{"a long key": [10, -2.5e3, null, {"b": "c\n\u00e9\\ and more"}]}"#)) {
        if let Ok(value @ serde_json::Value::Object(_)) = serde_json::from_str(&text) {
            prop_assert!(same(&json::parse_or_yaml(&text).unwrap(), &value));
        }
    }

    #[test]
    fn shapes(text in prop_oneof![
        damaged(r#"[node=2+{-x}/slot=[1,3]{"a"}/[core=2-8:2:*;memory{unit:GB}];ssd{with:[{type:a,count:1}]}]"#),
        scraps(),
    ]) {
        audit(Jobspec::from_shape(&text, Vec::new()));
    }

    #[test]
    fn constraints(text in prop_oneof![damaged("not (odd,^b || -rank:0-2,7) and host:'n[0-3]' c"), scraps()]) {
        if let Ok(constraint) = text.parse::<Constraint>() {
            constraint.hosts(&GRAPH).unwrap();
        }
    }
}
