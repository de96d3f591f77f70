//! Checks that every declared call is listed in some crate's test of the recorded formats. The encoding of a
//! call that is not listed could change unnoticed.

use std::fs;
use std::path::Path;

/// The text of all Rust sources under a folder, without the calls that tests declare for themselves.
fn texts_under(dir: &Path) -> String {
    let mut texts = String::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            texts += &texts_under(&path);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let is_test =
                path.iter().any(|part| part == "tests.rs") || path.parent().unwrap().ends_with("tests");
            texts += &if is_test { text.replace("call!(", "") } else { text };
        }
    }
    texts
}

#[test]
fn every_declared_call_is_among_the_roots() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let sources = ["net", "raft", "actors", "node"].map(|name| texts_under(&repository.join(name))).concat();
    let lines = || sources.lines().map(str::trim);
    let roots = Vec::from_iter(lines().filter(|line| line.contains("call::<")));
    let mut count = 0;
    for declaration in lines().filter_map(|line| line.strip_prefix("call!(")) {
        let (name, _) = declaration.split_once(',').unwrap();
        let mut words = roots.iter().flat_map(|line| line.split(|c: char| !c.is_alphanumeric()));
        assert!(words.any(|word| word == name), "no `formats_match_the_recordings` lists `{name}`");
        count += 1;
    }
    assert!(count > 50, "only {count} calls were found");
}
