//! Tests that line ends, encodings, gzip, comments and spellings of numbers do not change the graph that a
//! file gives.

use super::*;

/// A reader that returns one byte at a time, so that every token is split between reads.
struct OneByteAtATime<'a>(&'a [u8]);

impl Read for OneByteAtATime<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        Read::take(&mut self.0, 1).read(buffer)
    }
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.replace("UTF-8", "UTF-16").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn byte_order_marks_line_ends_utf16_and_gzip_change_nothing() {
    for text in [JGF, RV1, GRUG, HWLOC_1, HWLOC_2, TOML] {
        let windows = format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"));
        let forms = [
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
            gzip(text.as_bytes()),
            gzip(&utf16(&windows, u16::to_le_bytes)),
            windows.into_bytes(),
        ];
        for bytes in forms {
            assert_eq!(Inventory::parse(&bytes).unwrap(), parse(text));
        }
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused() {
    for text in [JGF, RV1, GRUG, HWLOC_1, HWLOC_2, TOML] {
        for bytes in [utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)] {
            assert!(Inventory::parse(&bytes).unwrap_err().message.contains("no UTF-16 byte order mark"));
        }
    }
}

#[test]
fn comments_escapes_and_loose_numbers_change_nothing() {
    let loose = JGF
        .replace("1024", "1024.0")
        .replace("\"rank\": 3", "\"rank\" /* é */ : \"3\", // the broker\n\"uniq_id\": null")
        .replace("\"id\": 4", "\"i\\u0064\": 4e0,\"extra\": [[], {\"a\": true}, -1.5]")
        .replace("ü", "\\u00fc")
        .replace("🏔", "\\ud83c\\udfd4")
        .replace("/lab0/", "\\/lab0\\/")
        .replace("\n]", ",\n]");
    for head in ["# By hand.\n", "/** By hand. **/", "// By hand.\n"] {
        assert_eq!(parse(&format!("{head}{loose} // The end.")), parse(JGF));
    }
    assert_eq!(parse(&RV1.replace("\"4\"", "4").replace(": 1,", ": \"1\",")), parse(RV1));
    assert_eq!(parse(&GRUG.replace(">16<", ">\n 16.0 <!-- GB --> <")), parse(GRUG));
}

#[test]
fn a_token_or_a_character_may_straddle_a_block() {
    let start = JGF.find('🏔').unwrap();
    let padded = format!("{{{}{}", " ".repeat(1 << 16), &JGF[1..]);
    assert_eq!(
        Inventory::read(OneByteAtATime(padded.as_bytes()), &ReadOptions::default()).unwrap(),
        parse(JGF)
    );
    for shift in 0..4 {
        let padded = format!("\u{feff}{}{JGF}", " ".repeat((1 << 15) - start + shift - 2));
        assert_eq!(Inventory::parse(&utf16(&padded, u16::to_be_bytes)).unwrap(), parse(JGF));
    }
}
