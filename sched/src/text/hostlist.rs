//! Hostlists: lists of names written as `node[0-3,7]`, as in Slurm and Flux (RFC 29).

use std::fmt::Write;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::idset;

/// The most names that one hostlist may expand to.
pub(crate) const MAX_NAMES: u64 = 1 << 20;
const MAX_NAME_LENGTH: usize = 255;

/// Expands a hostlist into its names, in the order written. Repeated names are kept.
pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    Hostlist::parse(list)?.for_each_name(|name| names.push(name.to_owned()));
    Ok(names)
}

/// A hostlist that has been checked and counted, but not expanded, so that a huge list costs no memory.
pub(crate) struct Hostlist<'a> {
    patterns: Vec<Pattern<'a>>,
    /// How many names the list expands to.
    pub(crate) names: u64,
}

/// One comma-separated item of a hostlist, such as `node[08-10]-ib` or `rack[1-2]node[1,3]`.
struct Pattern<'a> {
    /// Empty for a name without brackets.
    brackets: Vec<Brackets<'a>>,
    /// The text after the last pair of brackets.
    suffix: &'a str,
}

/// One pair of brackets, with the text before it.
struct Brackets<'a> {
    prefix: &'a str,
    ids: Vec<RangeInclusive<u64>>,
    /// The number of digits to which ids are padded with zeros, or 0 for no padding.
    width: usize,
}

impl<'a> Hostlist<'a> {
    pub(crate) fn parse(list: &'a str) -> Result<Self, String> {
        let mut hostlist = Self { patterns: Vec::new(), names: 0 };
        let mut in_brackets = false;
        let separates = |c: char| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            c == ',' && !in_brackets
        };
        for expression in list.split(separates).map(str::trim).filter(|text| !text.is_empty()) {
            let bad = |why| format!("bad hostlist `{expression}`: {why}");
            let pattern = Pattern::parse(expression).map_err(bad)?;
            hostlist.names = hostlist.names.saturating_add(pattern.count_names());
            if hostlist.names > MAX_NAMES {
                return Err(bad(format!("a list may have {MAX_NAMES} names")));
            }
            hostlist.patterns.push(pattern);
        }
        Ok(hostlist)
    }

    /// Calls `visit` with each name, in the order written.
    pub(crate) fn for_each_name(&self, mut visit: impl FnMut(&str)) {
        let mut name = String::new();
        for pattern in &self.patterns {
            name.clear();
            visit_names(&mut name, &pattern.brackets, pattern.suffix, &mut visit);
        }
    }
}

/// Calls `visit` with each name that begins with `name` and goes on with these brackets and this suffix. The
/// last brackets count fastest.
fn visit_names(name: &mut String, brackets: &[Brackets<'_>], suffix: &str, visit: &mut impl FnMut(&str)) {
    let Some((Brackets { prefix, ids, width }, later)) = brackets.split_first() else {
        name.push_str(suffix);
        return visit(name);
    };
    let length = name.len();
    for id in ids.iter().cloned().flatten() {
        name.truncate(length);
        let _ = write!(name, "{prefix}{id:0width$}");
        visit_names(name, later, suffix, visit);
    }
}

impl<'a> Pattern<'a> {
    fn parse(expression: &'a str) -> Result<Self, String> {
        let mut brackets = Vec::new();
        let mut suffix = expression;
        while let Some((prefix, rest)) = suffix.split_once('[') {
            let (inside, after) = rest.split_once(']').ok_or("`[` is never closed")?;
            brackets.push(Brackets::parse(prefix, inside)?);
            suffix = after;
        }
        let mut affixes = brackets.iter().map(|pair| pair.prefix).chain([suffix]).flat_map(str::chars);
        if let Some(c) = affixes.find(|&c| !c.is_ascii_graphic() || c == ']') {
            return Err(format!("unexpected {c:?}; write names like node[0-3,7]"));
        }
        if brackets.iter().map(Brackets::longest_text).sum::<usize>() + suffix.len() > MAX_NAME_LENGTH {
            return Err(format!("a name may have {MAX_NAME_LENGTH} characters"));
        }
        Ok(Self { brackets, suffix })
    }

    fn count_names(&self) -> u64 {
        self.brackets.iter().map(Brackets::count_ids).fold(1, u64::saturating_mul)
    }
}

impl<'a> Brackets<'a> {
    fn parse(prefix: &'a str, inside: &str) -> Result<Self, String> {
        let mut ids = Vec::new();
        for item in inside.split(',') {
            let range = idset::range(item.trim(), padded_id)
                .ok_or_else(|| format!("`{item}` is neither a number nor a rising range such as 0-3"))?;
            ids.push(range);
        }
        let first = inside.split([',', '-']).next().unwrap_or_default().trim();
        Ok(Self { prefix, ids, width: padded_width(first) })
    }

    /// The length of the prefix with the longest id.
    fn longest_text(&self) -> usize {
        let digits = self.ids.iter().map(|ids| ids.end().checked_ilog10().unwrap_or(0) as usize + 1).max();
        self.prefix.len() + digits.unwrap_or(0).max(self.width)
    }

    fn count_ids(&self) -> u64 {
        let sizes = self.ids.iter().map(|ids| (ids.end() - ids.start()).saturating_add(1));
        sizes.fold(0, u64::saturating_add)
    }
}

/// Parses an id of a hostlist. Unlike an id of an idset, it may have leading zeros.
fn padded_id(digits: &str) -> Option<u64> {
    if digits.starts_with(|c: char| c.is_ascii_digit()) { digits.parse().ok() } else { None }
}

/// The width to which a pattern pads its ids, given the digits of its first id. 0 means no padding.
fn padded_width(digits: &str) -> usize {
    if digits.starts_with('0') { digits.len() } else { 0 }
}

/// Writes names as a hostlist, keeping their order. Neighbours with the same prefix share one pair of
/// brackets.
pub fn compress<S: AsRef<str>>(names: &[S]) -> String {
    let mut patterns = SmallVec::<[Bracketed<'_>; 1]>::new();
    for name in names.iter().map(AsRef::as_ref) {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &name[prefix.len()..];
        let id = digits.parse::<u64>().ok();
        match (patterns.last_mut(), id) {
            (Some(pattern), Some(id)) if pattern.can_include(prefix, digits, id) => pattern.push(id),
            _ => {
                let ranges = id.map(|id| (id, id)).into_iter().collect();
                patterns.push(Bracketed { name, prefix, width: padded_width(digits), ranges });
            }
        }
    }
    let mut text = String::new();
    for (index, pattern) in patterns.iter().enumerate() {
        if index > 0 {
            text.push(',');
        }
        pattern.write(&mut text);
    }
    text
}

/// Neighbouring names that [`compress`] writes as one pattern, such as `node[0-3,7]`.
struct Bracketed<'a> {
    name: &'a str,
    prefix: &'a str,
    width: usize,
    /// The first and last id of each range. Empty if the name does not end in a number.
    ranges: SmallVec<[(u64, u64); 4]>,
}

impl Bracketed<'_> {
    /// Whether a name with this prefix and these digits can be written as part of this pattern.
    fn can_include(&self, prefix: &str, digits: &str, id: u64) -> bool {
        let significant_digits = id.max(1).ilog10() as usize + 1;
        !self.ranges.is_empty() && self.prefix == prefix && digits.len() == significant_digits.max(self.width)
    }

    fn push(&mut self, id: u64) {
        match self.ranges.last_mut() {
            Some((_, last)) if last.checked_add(1) == Some(id) => *last = id,
            _ => self.ranges.push((id, id)),
        }
    }

    fn write(&self, text: &mut String) {
        if self.ranges.len() <= 1 && self.ranges.iter().all(|(first, last)| first == last) {
            return text.push_str(self.name);
        }
        text.push_str(self.prefix);
        for (index, &(first, last)) in self.ranges.iter().enumerate() {
            text.push(if index == 0 { '[' } else { ',' });
            self.write_id(first, text);
            if first != last {
                text.push('-');
                self.write_id(last, text);
            }
        }
        text.push(']');
    }

    fn write_id(&self, id: u64, text: &mut String) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(id);
        text.extend(std::iter::repeat_n('0', self.width.saturating_sub(digits.len())));
        text.push_str(digits);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_padding_and_suffixes_expand() {
        assert_eq!(
            expand("a[1-2,7],b, c[08-10]-ib").unwrap(),
            ["a1", "a2", "a7", "b", "c08-ib", "c09-ib", "c10-ib"]
        );
        assert_eq!(expand("n[005,4]").unwrap(), ["n005", "n004"]);
        assert_eq!(expand("[08-9,3,3]x").unwrap(), ["08x", "09x", "03x", "03x"]);
        assert_eq!(expand("r[1-2]n[1,3]x").unwrap(), ["r1n1x", "r1n3x", "r2n1x", "r2n3x"]);
        assert!(expand("").unwrap().is_empty());
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in [
            "n[1",
            "n]",
            "n[]",
            "n[3-1]",
            "n[a]",
            "n[+1]",
            "n[1,]",
            "n[1[2]]",
            "r[0-1024]n[0-1023]",
            "a b",
            "n[0-18446744073709551615]",
        ] {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    #[test]
    fn neighbours_compress() {
        assert_eq!(compress(&["n0", "n1", "n2", "n7", "login", "g09", "g10"]), "n[0-2,7],login,g[09-10]");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn compressing_loses_nothing(names in prop::collection::vec("[ab][019]{0,3}", 0..12)) {
            prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
        }

        #[test]
        fn fuzzed_text_is_refused_or_counted(text in r"([ab]{0,2}(\[([0-9]{1,2}[,-]){0,2}[0-9]{1,2}\])?[,,,x é\[\]]){0,3}") {
            if let Ok(list) = Hostlist::parse(&text) {
                let names = expand(&text).unwrap();
                prop_assert_eq!(names.len() as u64, list.names);
                prop_assert_eq!(expand(&compress(&names)).unwrap(), names);
            }
        }
    }
}
