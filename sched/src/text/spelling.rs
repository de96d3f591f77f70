//! Guesses which word a misspelt one was meant to be.

/// The closest known word, if it is close enough that a slip is likelier than another word.
pub(crate) fn meant<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let allowed = |known: &str| match known.len() {
        // `cmd` is no slip for `cwd`, but `cdw` and `cwds` are.
        ..4 => {
            usize::from(word.trim_end_matches('s').chars().all(|c| known.contains(c.to_ascii_lowercase())))
        }
        4..8 => 1,
        _ => 2,
    };
    let close =
        |edits, known: &str| edits <= allowed(known) && within(edits, word.as_bytes(), known.as_bytes());
    (0..=2).find_map(|edits| known.iter().copied().find(|known| close(edits, known)))
}

/// Says that a word is not known, and what to write instead.
pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    match meant(word, known) {
        Some(meant) => format!("unknown {what} `{word}`; did you mean `{meant}`?"),
        None => format!("unknown {what} `{word}`; expected one of `{}`", known.join("`, `")),
    }
}

/// Whether `edits` turn one word into the other. A swap of neighbours is one edit, and case is free.
fn within(edits: usize, a: &[u8], b: &[u8]) -> bool {
    let same = a.iter().zip(b).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count();
    let a = &a[same..];
    let b = &b[same..];
    if a.is_empty() || b.is_empty() || edits == 0 || a.len().abs_diff(b.len()) > edits {
        return a.len().max(b.len()) <= edits;
    }
    let swapped = matches!((a, b), ([p, q, ..], [r, s, ..]) if [*p, *q].eq_ignore_ascii_case(&[*s, *r]));
    let skipping = |(i, j)| within(edits - 1, &a[i..], &b[j..]);
    [(1, 1), (1, 0), (0, 1)].into_iter().any(skipping) || (swapped && skipping((2, 2)))
}
