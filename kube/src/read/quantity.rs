//! Parses Kubernetes quantities, such as `250m`, `1.5Gi` and `2e3`.

/// Parses a quantity into units of `10^-decimals`, so 3 decimals turn CPUs into millicores. The result is
/// rounded up, and saturates at `u64::MAX`. `None` if the text is malformed or negative, or has too many
/// digits.
pub(crate) fn parse(text: &str, decimals: i32) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let suffix_start = text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len());
    let (number, suffix) = text.split_at(suffix_start);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|at| at as i32);
    // The suffix multiplies the number by 2^twos and by 10^tens.
    let (twos, tens) = if let Some(power) = position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (10 * power, 0)
    } else if let Some(power) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * (power - 3))
    } else {
        (0, suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into())
    };
    let tens = tens + decimals - i32::try_from(fraction.len()).ok()?;
    let scaled = digits.saturating_mul(1 << twos);
    let power = 10u128.saturating_pow(tens.unsigned_abs());
    let value = if tens < 0 { scaled.div_ceil(power) } else { scaled.saturating_mul(power) };
    Some(value.try_into().unwrap_or(u64::MAX))
}

#[test]
fn every_notation_is_read_and_rounded_up() {
    let cases = [
        ("250m", 3, 250),
        ("2", 3, 2000),
        ("0.1", 3, 100),
        ("1n", 3, 1),
        ("1.5Gi", 0, 3 << 29),
        ("129M", 0, 129_000_000),
        ("129e6", 0, 129_000_000),
        ("1E", 0, 10u64.pow(18)),
        ("1E3", 0, 1000),
        ("+15e-1", 0, 2),
        ("0", 0, 0),
        ("9e999", 0, u64::MAX),
    ];
    for (text, decimals, value) in cases {
        assert_eq!(parse(text, decimals), Some(value), "{text}");
    }
    for text in ["", ".", "-1", "1.2.3", "Gi", "1GB", "1é"] {
        assert_eq!(parse(text, 0), None, "{text}");
    }
}
