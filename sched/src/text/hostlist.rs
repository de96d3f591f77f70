//! Lists of names written as `node[0-3,7]` (Flux RFC 29).

use std::fmt::Write;
use std::ops::RangeInclusive;

use super::idset;

pub(crate) const MAX_NAMES: u64 = 1 << 20;
const MAX_NAME: usize = 255;

pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    Hostlist::parse(list)?.for_each(|name| names.push(name.to_owned()));
    Ok(names)
}

/// A list that is checked and counted, but not yet expanded.
pub(crate) struct Hostlist<'a> {
    patterns: Vec<Pattern<'a>>,
    pub(crate) names: u64,
}

struct Pattern<'a> {
    prefix: &'a str,
    /// Empty for a plain name.
    ids: Vec<RangeInclusive<u64>>,
    width: usize,
    suffix: &'a str,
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
            hostlist.names = hostlist.names.saturating_add(pattern.names());
            if hostlist.names > MAX_NAMES {
                return Err(bad(format!("a list may have {MAX_NAMES} names")));
            }
            hostlist.patterns.push(pattern);
        }
        Ok(hostlist)
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(&str)) {
        let mut name = String::new();
        for Pattern { prefix, ids, width, suffix } in &self.patterns {
            if ids.is_empty() {
                visit(prefix);
            }
            for id in ids.iter().cloned().flatten() {
                name.clear();
                let _ = write!(name, "{prefix}{id:0width$}{suffix}");
                visit(&name);
            }
        }
    }
}

impl<'a> Pattern<'a> {
    fn parse(expression: &'a str) -> Result<Self, String> {
        let mut pattern = Self { prefix: expression, ids: Vec::new(), width: 0, suffix: "" };
        if let Some((prefix, rest)) = expression.split_once('[') {
            let (ids, suffix) = rest.split_once(']').ok_or("`[` is never closed")?;
            // Unlike an idset's, these ids may be padded, repeated and in any order.
            let padded = |id: &str| id.starts_with(|c: char| c.is_ascii_digit()).then(|| id.parse().ok())?;
            let range = |item: &str| {
                idset::range(item.trim(), padded)
                    .ok_or_else(|| format!("`{item}` is neither a number nor a rising range such as 0-3"))
            };
            let first = ids.split([',', '-']).next().unwrap_or_default().trim();
            let width = if first.starts_with('0') { first.len() } else { 0 };
            pattern =
                Self { prefix, ids: ids.split(',').map(range).collect::<Result<_, _>>()?, width, suffix };
        }
        let mut affixes = pattern.prefix.chars().chain(pattern.suffix.chars());
        if let Some(c) = affixes.find(|&c| !c.is_ascii_graphic() || matches!(c, '[' | ']')) {
            return Err(format!("unexpected {c:?}; write names like node[0-3,7]"));
        }
        let digits = pattern.ids.iter().map(|ids| ids.end().checked_ilog10().unwrap_or(0) as usize + 1).max();
        if pattern.prefix.len() + digits.unwrap_or(0).max(pattern.width) + pattern.suffix.len() > MAX_NAME {
            return Err(format!("a name may have {MAX_NAME} characters"));
        }
        Ok(pattern)
    }

    fn names(&self) -> u64 {
        let sizes = self.ids.iter().map(|ids| (ids.end() - ids.start()).saturating_add(1));
        sizes.fold(0, u64::saturating_add).max(1)
    }
}

/// The shortest list, among those that keep the order, that expands to these names.
pub fn compress<S: AsRef<str>>(names: &[S]) -> String {
    let mut groups: Vec<Group<'_>> = Vec::new();
    for name in names.iter().map(AsRef::as_ref) {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &name[prefix.len()..];
        let id = digits.parse::<u64>().ok();
        match (groups.last_mut(), id) {
            (Some(group), Some(id)) if group.takes(prefix, digits, id) => group.push(id),
            _ => {
                let width = if digits.starts_with('0') { digits.len() } else { 0 };
                groups.push(Group { name, prefix, width, runs: id.map(|id| (id, id)).into_iter().collect() });
            }
        }
    }
    groups.iter().map(Group::render).collect::<Vec<_>>().join(",")
}

struct Group<'a> {
    name: &'a str,
    prefix: &'a str,
    width: usize,
    runs: Vec<(u64, u64)>,
}

impl Group<'_> {
    fn takes(&self, prefix: &str, digits: &str, id: u64) -> bool {
        !self.runs.is_empty()
            && self.prefix == prefix
            && format!("{id:0width$}", width = self.width) == digits
    }

    fn push(&mut self, id: u64) {
        match self.runs.last_mut() {
            Some((_, last)) if last.checked_add(1) == Some(id) => *last = id,
            _ => self.runs.push((id, id)),
        }
    }

    fn render(&self) -> String {
        if self.runs.len() <= 1 && self.runs.iter().all(|(first, last)| first == last) {
            return self.name.to_owned();
        }
        let mut text = self.prefix.to_owned();
        let width = self.width;
        for (index, (first, last)) in self.runs.iter().enumerate() {
            let _ = write!(text, "{}{first:0width$}", if index == 0 { '[' } else { ',' });
            if first != last {
                let _ = write!(text, "-{last:0width$}");
            }
        }
        text + "]"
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
            "n[1][2]",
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
