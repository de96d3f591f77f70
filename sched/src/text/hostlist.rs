//! Lists of names written as `node[0-3,7]` (Flux RFC 29).

use std::fmt::Write;

use super::idset;

const MAX_NAMES: usize = 1 << 20;
const MAX_AFFIX: usize = 255;

pub fn expand(list: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    let mut in_brackets = false;
    let separates = |c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    for expression in list.split(separates).map(str::trim).filter(|text| !text.is_empty()) {
        expand_one(expression, &mut names).map_err(|why| format!("bad hostlist `{expression}`: {why}"))?;
    }
    Ok(names)
}

fn expand_one(expression: &str, names: &mut Vec<String>) -> Result<(), String> {
    let (prefix, ids, suffix) = match expression.split_once('[') {
        None => (expression, None, ""),
        Some((prefix, rest)) => {
            let (ids, suffix) = rest.split_once(']').ok_or("`[` is never closed")?;
            (prefix, Some(ids), suffix)
        }
    };
    if let Some(c) = prefix.chars().chain(suffix.chars()).find(|c| !c.is_ascii_graphic() || "[]".contains(*c))
    {
        return Err(format!("unexpected {c:?}; write names like node[0-3,7]"));
    }
    let first = ids.and_then(|ids| ids.trim().split([',', '-']).next()).unwrap_or_default();
    if prefix.len() + first.len() + suffix.len() > MAX_AFFIX {
        return Err(format!("a name may have {MAX_AFFIX} characters"));
    }
    let Some(ids) = ids else {
        names.push(expression.to_owned());
        return Ok(());
    };
    if first.is_empty() {
        return Err("the brackets must start with a number".into());
    }
    let width = if first.starts_with('0') { first.len() } else { 0 };
    for range in idset::ranges(ids)? {
        if range.end() - range.start() >= MAX_NAMES.saturating_sub(names.len()) as u64 {
            return Err(format!("a list may have {MAX_NAMES} names"));
        }
        names.extend(range.map(|id| format!("{prefix}{id:0width$}{suffix}")));
    }
    Ok(())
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
        let (mut text, width) = (self.prefix.to_owned(), self.width);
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
        assert!(expand("").unwrap().is_empty());
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["n[1", "n]", "n[]", "n[3-1]", "n[a]", "n[1][2]", "a b", "n[0-18446744073709551615]"] {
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
    }
}
