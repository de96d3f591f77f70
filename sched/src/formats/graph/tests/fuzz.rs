//! Property tests: a damaged graph file gives either a valid graph or an error, and never a panic.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

/// Replacements for a word of a file: boundary values, punctuation and names that mean something to a reader.
const WORDS: [&str; 24] = [
    "",
    "0",
    "1",
    "2",
    "5",
    "-1",
    "64",
    "1e3",
    "4294967296",
    "9223372036854775807",
    "-9223372036854775808",
    "null",
    "{",
    "[",
    "\"",
    "\\",
    "\\ud800",
    "/*",
    "<!--",
    "&#0;",
    "é",
    "node",
    "power",
    "containment",
];

/// One random edit to a file.
#[derive(Clone, Debug)]
enum Damage {
    Byte(Index, u8),
    Cut(Index),
    /// This edit and those below it often leave the syntax valid, so they test the checks that come after
    /// parsing.
    Word(Index, &'static str),
    SwapWords(Index, Index),
    DropLine(Index),
    CopyLine(Index, Index),
}

fn damage() -> impl Strategy<Value = Vec<Damage>> {
    let at = any::<Index>;
    let one = prop_oneof![
        2 => (at(), any::<u8>()).prop_map(|(at, byte)| Damage::Byte(at, byte)),
        1 => at().prop_map(Damage::Cut),
        8 => (at(), select(&WORDS[..])).prop_map(|(at, word)| Damage::Word(at, word)),
        8 => (at(), at()).prop_map(|(a, b)| Damage::SwapWords(a, b)),
        3 => at().prop_map(Damage::DropLine),
        3 => (at(), at()).prop_map(|(from, to)| Damage::CopyLine(from, to)),
    ];
    prop::collection::vec(one, 1..4)
}

fn apply(bytes: Vec<u8>, damage: &Damage) -> Vec<u8> {
    let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let mut parts: Vec<&[u8]> = match damage {
        Damage::Byte(..) | Damage::Cut(_) => bytes.chunks(1).collect(),
        Damage::Word(..) | Damage::SwapWords(..) => bytes.chunk_by(|a, b| in_word(a) == in_word(b)).collect(),
        Damage::DropLine(_) | Damage::CopyLine(..) => bytes.split_inclusive(|&byte| byte == b'\n').collect(),
    };
    let words: Vec<usize> = (0..parts.len()).filter(|&part| in_word(&parts[part][0])).collect();
    let count = parts.len();
    match damage {
        _ if words.is_empty() => {}
        Damage::Byte(at, byte) => parts[at.index(count)] = std::slice::from_ref(byte),
        Damage::Cut(at) => parts.truncate(at.index(count)),
        Damage::Word(at, word) => parts[*at.get(&words)] = word.as_bytes(),
        Damage::SwapWords(a, b) => parts.swap(*a.get(&words), *b.get(&words)),
        Damage::DropLine(at) => _ = parts.remove(at.index(count)),
        Damage::CopyLine(from, to) => parts.insert(to.index(count), parts[from.index(count)]),
    }
    parts.concat()
}

/// Damages a sample, and asserts that the inventory makes a valid graph if the reader accepts it.
fn assert_valid_or_refused(sample: impl Into<Vec<u8>>, damage: &[Damage]) {
    let bytes = damage.iter().fold(sample.into(), apply);
    for options in [ReadOptions::default(), power()] {
        if let Ok(inventory) = Inventory::read(&bytes[..], &options) {
            // Readers do not add up sizes, so `Graph::new` may still find a total that is out of range.
            assert!(Graph::new(inventory).err().is_none_or(|why| why.ends_with("out of range")));
        }
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(400))]

    #[test]
    fn jgf(damage in damage()) {
        assert_valid_or_refused(JGF, &damage);
    }

    #[test]
    fn rv1(damage in damage()) {
        assert_valid_or_refused(RV1, &damage);
    }

    #[test]
    fn grug(damage in damage()) {
        assert_valid_or_refused(GRUG, &damage);
    }

    #[test]
    fn hwloc(sample in select(&[HWLOC_1, HWLOC_2][..]), damage in damage()) {
        assert_valid_or_refused(sample, &damage);
    }

    #[test]
    fn toml(damage in damage()) {
        assert_valid_or_refused(TOML, &damage);
    }

    #[test]
    fn gzip_and_utf16(packed: bool, damage in damage()) {
        let wide: Vec<u8> = format!("\u{feff}{JGF}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_valid_or_refused(if packed { gzip(&wide) } else { wide }, &damage);
    }

    #[test]
    fn strings_read_as_serde_json_writes_them(key in "\\PC{0,20}", value: String) {
        let pair = serde_json::json!({ &key: value }).to_string();
        let inventory = parse(&JGF.replace(r#"{"site": "Zürich 🏔"}"#, &pair));
        prop_assert_eq!(&*inventory.vertices[1].properties, [(key, value)]);
    }
}
