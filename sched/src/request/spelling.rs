//! Guesses which word a misspelt one was meant to be.

/// The closest known word, if it is close enough that a slip is likelier than another word.
pub(super) fn meant<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let close = known.iter().filter(|known| known.len().abs_diff(word.len()) <= 2).filter_map(|&known| {
        let word = word.to_ascii_lowercase();
        let slips = slips(word.as_bytes(), known.as_bytes());
        let allowed = match known.len() {
            // `cmd` is no slip for `cwd`, but `cdw` is.
            ..4 => usize::from(word.bytes().all(|byte| known.as_bytes().contains(&byte))),
            4..8 => 1,
            _ => 2,
        };
        (slips <= allowed).then_some((slips, known))
    });
    close.min().map(|(_, known)| known)
}

/// Says that a word is not known, and what to write instead.
pub(super) fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    match meant(word, known) {
        Some(meant) => format!("unknown {what} `{word}`; did you mean `{meant}`?"),
        None => format!("unknown {what} `{word}`; expected one of `{}`", known.join("`, `")),
    }
}

/// Edit distance, with a swap of neighbours as one edit.
fn slips(a: &[u8], b: &[u8]) -> usize {
    let mut table: Vec<Vec<usize>> = (0..=a.len()).map(|i| (i..=i + b.len()).collect()).collect();
    for i in 1..=a.len() {
        for j in 1..=b.len() {
            let replace = table[i - 1][j - 1] + usize::from(a[i - 1] != b[j - 1]);
            table[i][j] = replace.min(table[i - 1][j] + 1).min(table[i][j - 1] + 1);
            if i > 1 && j > 1 && (a[i - 1], a[i - 2]) == (b[j - 2], b[j - 1]) {
                table[i][j] = table[i][j].min(table[i - 2][j - 2] + 1);
            }
        }
    }
    table[a.len()][b.len()]
}
