//! A call that no crate lists among its roots could change unnoticed.

use std::fs;
use std::path::Path;

fn texts_under(dir: &Path, extension: &str) -> String {
    let mut texts = String::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            texts += &texts_under(&path, extension);
        } else if path.extension().is_some_and(|own| own == extension) && !path.ends_with("tests.rs") {
            texts += &fs::read_to_string(path).unwrap();
        }
    }
    texts
}

#[test]
fn every_declared_call_is_recorded() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let recorded = texts_under(&repository.join("tests/data/formats"), "json");
    let sources = ["net", "raft", "actors", "node"].map(|name| texts_under(&repository.join(name), "rs"));
    let mut count = 0;
    for line in sources.iter().flat_map(|text| text.lines()).filter(|line| line.starts_with("call!(")) {
        let method = line.split('"').nth(1).unwrap();
        assert!(recorded.contains(&format!("\"call {method}\"")), "`{method}` is in no recording");
        count += 1;
    }
    assert!(count > 50, "only {count} calls were found");
}
