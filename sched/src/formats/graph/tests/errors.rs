//! Tests that the error for a bad graph file says what is wrong, and where.

use super::*;

fn refusal(bytes: impl AsRef<[u8]>, options: &ReadOptions) -> String {
    Inventory::read(bytes.as_ref(), options).unwrap_err().to_string()
}

/// Checks cases of `(good, bad, expected)`: with its first `good` replaced by `bad`, `text` must give an
/// error that starts with `expected`.
fn check(text: &str, cases: &[(&str, &str, &str)]) {
    for (good, bad, expected) in cases {
        let found = refusal(text.replacen(good, bad, 1), &ReadOptions::default());
        assert!(found.starts_with(expected), "{bad:.60}: {found}");
    }
}

#[test]
fn jgf_errors() {
    let deep = format!("{{\"x\": {}", "[".repeat(1000));
    check(
        JGF,
        &[
            ("graph", "grpah", "line 1, column 2: unknown key `grpah`; did you mean `graph`?"),
            ("edges", "edge", "line 10, column 4: unknown key `edge`; did you mean `edges`?"),
            ("type", "tpye", "line 2, column 26: unknown key `tpye`; did you mean `type`?"),
            ("\"type\"", "\"colour\"", "line 2, column 25: this vertex has no `type`"),
            ("🏔\"}", "🏔\" x}", "line 3, column 102: expected `,` or `}`, not `x`"),
            ("1024", "10.5", "line 6, column 58: `10.5` is not a whole number"),
            ("1024", "0", "line 6, column 58: a size must be at least 1"),
            ("\"GiB\"", "GiB", "line 6, column 72: `GiB` is not a JSON value"),
            ("\"id\": \"4\"", "\"id\": \"2\"", "line 7, column 1: vertex id `2` is used twice"),
            ("\"target\": \"4\"", "\"target\": \"x\"", "line 15, column 1: this edge names vertex `x`"),
            ("\"target\": \"4\"", "\"target\": \"2\"", "line 7, column 1: core1 cannot be reached"),
            ("\"in\"", "\"contains\"", "line 3, column 1: the edges to n07 form a loop"),
            ("]}}", "]}", "line 18, column 3: expected `,` or `}`, but the file ends here"),
            ("]}}", "]}}}", "line 18, column 4: expected the end of the file"),
            ("]}}", "/* ]}}", "line 18, column 1: this comment is never closed"),
            ("{", &deep, "line 1, column 135: values may be nested 128 deep"),
        ],
    );
}

#[test]
fn rv1_errors() {
    check(
        RV1,
        &[
            (": 1,", ": 2,", "line 1, column 13: this R document has version 2"),
            ("R_lite", "r_lite", "line 2, column 1: unknown key `r_lite`; did you mean `R_lite`?"),
            ("\"version\"", "\"schedulng\"", "line 1, column 2: unknown key `schedulng`; did you mean"),
            ("2,9", "2,4", "line 2, column 82: rank 4 is listed twice"),
            ("2,9", "9-2", "line 2, column 21: `9-2` is neither"),
            ("08-09", "08", "line 3, column 13: `R_lite` has 3 ranks, but `nodelist` names only 2"),
            ("2,9", "0-4000000000", "line 2, column 21: an R document may have 1048576 ranks"),
            ("0-69", "0-4000000000", "line 2, column 21: a graph may have 33554432 resources"),
            ("0-69", "0-18446744073709551615", "line 2, column 49: an id may be at most"),
            ("08-09", "0-4000000000", "line 3, column 14: bad hostlist"),
        ],
    );
}

#[test]
fn grug_errors() {
    check(
        GRUG,
        &[
            ("\"size\"", "\"szie\"", "line 10, column 46: unknown key `szie`; did you mean `size`?"),
            ("multi_scale", "multiscale", "line 4, column 1: unknown setting `multiscale`; did you mean"),
            (">16<", ">many<", "line 10, column 46: `size` must be a whole number"),
            (
                "target=\"rack\"",
                "target=\"rakc\"",
                "line 15, column 1: there is no node `rakc`; did you mean `rack`?",
            ),
            ("source=", "sorce=", "line 15, column 1: unknown attribute `sorce`; did you mean `source`?"),
            (
                "ASSOCIATE_IN",
                "ASSOCIATE_ON",
                "line 19, column 71: unknown `gen_method` `ASSOCIATE_ON`; did you",
            ),
            (">1<", ">0<", "line 3, column 1: the graph has no `containment` subsystem"),
            ("</graph>", "", "line 23, column 1: bad XML"),
            ("</graphml>", "", "line 22, column 9: the file ends before"),
            (">2<", ">1000<", "line 18, column 1: a graph may have 33554432 resources"),
            (">2<", ">2147483647<", "line 15, column 1: a graph may have 33554432 resources"),
            (
                "<graphml",
                "<!DOCTYPE a [<!ENTITY b 'c'>]><graphml",
                "line 3, column 14: entities are not supported",
            ),
        ],
    );
}

#[test]
fn hwloc_and_toml_errors() {
    let deep = format!("{}{}</topology>", "<object type='Group'>".repeat(50_000), "</object>".repeat(50_000));
    let wide: String = (0..300).map(|n| format!(" a{n}='1'")).collect();
    assert!(refusal(format!("<topology>{deep}"), &ReadOptions::default()).ends_with("may have 64 levels"));
    check(
        HWLOC_2,
        &[
            ("2.0", "4.0", "line 1, column 1: hwloc XML version 4.0 is not supported"),
            ("Package", "Pakage", "line 3, column 2: unknown object type `Pakage`; did you mean `Package`?"),
            (" version=\"2.0\"", &wide, "line 1, column 2: an element may have 256 attributes"),
        ],
    );
    check(TOML, &[("cores", "croes", "line 6, column 1: unknown field `croes`; did you mean `cores`?")]);
}

#[test]
fn the_wrong_format_or_subsystem_is_named() {
    assert!(refusal(JGF, &only(Format::Grug)).starts_with("this is JSON, not GRUG"));
    assert!(refusal(HWLOC_1, &only(Format::Grug)).starts_with("this is hwloc XML, not GRUG"));
    assert!(refusal(GRUG, &only(Format::Jgf)).starts_with("this is XML, not JGF"));
    assert!(refusal(JGF, &only(Format::Rv1)).ends_with("has no `execution`"));
    assert!(refusal(RV1, &only(Format::Jgf)).ends_with("has no `graph`"));
    let network = ReadOptions { subsystem: Some("network".into()), ..ReadOptions::default() };
    for text in [JGF, RV1, GRUG, HWLOC_1, TOML] {
        assert!(refusal(text, &network).contains("no `network` subsystem"));
    }
}

#[test]
fn endless_and_damaged_streams_are_refused() {
    for (head, filler, limit) in [("", 0, "32 MiB"), ("<a>", b' ', "32 MiB"), ("{", b' ', "16 MiB")] {
        let endless = head.as_bytes().chain(std::io::repeat(filler));
        assert!(Inventory::read(endless, &ReadOptions::default()).unwrap_err().message.contains(limit));
    }
    let word = format!("\"{}\",", "x".repeat(1000));
    let idle = format!("{{\"notes\": [{}", word.repeat(70_000));
    assert!(refusal(idle, &ReadOptions::default()).contains("64 MiB without a vertex or an edge"));
    let packed = gzip(JGF.as_bytes());
    assert!(refusal(&packed[..packed.len() - 2], &ReadOptions::default()).contains("gzip"));
    assert!(
        refusal(b"{\"caf\xe9\": 1}", &ReadOptions::default())
            .starts_with("line 1, column 2: this is not UTF-8")
    );
}
