//! Sizes and times as people type and read them.

use std::time::Duration;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Splits `1.5 MiB` into its number and its unit in lower case.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// Reads one size. Every unit is a power of 1024, as in the settings.
fn parse(text: &str) -> Result<usize, String> {
    let bytes = quantity(text).and_then(|(number, unit)| {
        let power = UNITS.iter().position(|name| {
            let name = name.to_ascii_lowercase();
            unit.is_empty() || unit == name || unit == name[..1] || unit == name.replace('i', "")
        })?;
        Some(number * 1024f64.powi(power as i32)).filter(|bytes| power > 0 || bytes.fract() == 0.0)
    });
    match bytes {
        Some(bytes) if bytes <= (1u64 << 48) as f64 => Ok(bytes as usize),
        Some(_) => Err(format!("{text:?} is more than any machine's memory")),
        None => Err(format!("{text:?} is not a size; expected one such as 8, 64k or 1MiB, or a range such as 8..1M")),
    }
}

/// Reads sizes and ranges with commas between them. A range doubles from its first size, and includes its last.
pub fn parse_list(text: &str) -> Result<Vec<usize>, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        let (first, last) = (parse(first)?, parse(last.trim_start_matches('='))?);
        if first > last {
            return Err(format!("the range {item:?} ends before it starts"));
        }
        sizes
            .extend(std::iter::successors(Some(first), |size| Some((size * 2).max(1))).take_while(|&size| size < last));
        sizes.push(last);
    }
    Ok(sizes)
}

/// Reads a time above zero. A bare number is in seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let units = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("", 1.0), ("m", 60.0), ("h", 3600.0)];
    quantity(text)
        .and_then(|(number, unit)| Some(number * units.iter().find(|(name, _)| *name == unit)?.1))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "expected a time above zero, such as 0.5, 100ms or 2m".into())
}

/// A size in the largest unit that states it exactly.
pub fn display(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
    format!("{} {}", bytes >> (10 * power), UNITS[power])
}

/// An upper limit, unless it stands for none.
pub fn bound(last: u64) -> Option<u64> {
    (last != u64::MAX).then_some(last)
}

/// The sizes from `first` to `last`, both included.
pub fn display_range(first: u64, last: u64) -> String {
    match bound(last) {
        None if first == 0 => "any".into(),
        None => format!("{} and more", display(first)),
        Some(last) => format!("{} to {}", display(first), display(last)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_typed() {
        assert_eq!(parse_list("0,8B,64k,1MiB, 1.5 kb,5G"), Ok(vec![0, 8, 65536, 1 << 20, 1536, 5 << 30]));
        assert_eq!(parse_list("0..4,8..20"), Ok(vec![0, 1, 2, 4, 8, 16, 20]));
        for bad in ["", "k", "-1", "1.5", "8x", "8..", "9..8", "1e3", "99999999999999999999", "8,,9"] {
            assert!(parse_list(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_are_shown_exactly() {
        assert_eq!([0, 1023, 1024, 1025, 5 << 30].map(display), ["0 B", "1023 B", "1 KiB", "1025 B", "5 GiB"]);
    }
}
