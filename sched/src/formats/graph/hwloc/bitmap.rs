//! hwloc's bitmaps, such as `cpuset` and `nodeset`, which are sets of processors or of NUMA nodes.

use roxmltree::Node;

/// Reads an attribute such as `0x0000000f,,0x00000001`, which lists 32-bit words from the highest. Returns
/// `None` if the attribute is missing or malformed, or is an infinite set (`0xf...f`).
pub(super) fn bitmap(element: Node<'_, '_>, attribute: &str) -> Option<Bitmap> {
    let word = |word: &str| match word.trim().trim_start_matches("0x") {
        "" => Some(0),
        digits => u32::from_str_radix(digits, 16).ok(),
    };
    let mut words: Vec<u32> = element.attribute(attribute)?.rsplit(',').map(word).collect::<Option<_>>()?;
    words.truncate(words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1));
    Some(Bitmap(words))
}

/// A set of indexes, as 32-bit words from the lowest. It has no trailing zero words, so equal sets compare
/// equal.
#[derive(PartialEq)]
pub(super) struct Bitmap(Vec<u32>);

impl Bitmap {
    pub(super) fn has(&self, bit: i64) -> bool {
        usize::try_from(bit)
            .is_ok_and(|bit| self.0.get(bit / 32).is_some_and(|word| word >> (bit % 32) & 1 == 1))
    }

    pub(super) fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(a, b)| a & b != 0)
    }

    /// The lowest index in the set, or `None` if the set is empty.
    pub(super) fn first(&self) -> Option<usize> {
        let word = self.0.iter().position(|&word| word != 0)?;
        Some(word * 32 + self.0[word].trailing_zeros() as usize)
    }
}
