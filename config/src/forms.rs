//! The forms that values take. A function that fails answers with the forms that it accepts.

use std::time::Duration;

/// Each is 1024 times the one before.
const SIZE_UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// A whole number, in decimal or with `0x`.
pub(crate) fn count(text: &str) -> Result<u64, &'static str> {
    let digits = text.to_ascii_lowercase().replace('_', "");
    let number = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    };
    number.or(Err("a whole number, such as 4"))
}

pub(crate) fn switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "yes" | "y" | "true" | "1" => Ok(true),
        "off" | "no" | "n" | "false" | "0" => Ok(false),
        _ => Err("on or off (also yes, no, true, false, 1 or 0)"),
    }
}

/// Bytes. Every unit is a power of 1024, and `inf` is `u64::MAX`.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let unit = |name: &str| {
        if matches!(name, "" | "b" | "byte" | "bytes") {
            return Some(1);
        }
        let rest = ["k", "m", "g", "t"].map(|prefix| name.strip_prefix(prefix));
        let power = rest.iter().position(|rest| matches!(rest, Some("" | "b" | "i" | "ib")))?;
        Some(1024 << (10 * power))
    };
    quantity(text, unit).ok_or("a size such as 8192, 8k, 8KiB or 1.5M, or inf")
}

/// Nanoseconds. A bare number is in seconds, and `inf` is `u64::MAX`.
pub(crate) fn nanoseconds(text: &str) -> Result<u64, &'static str> {
    const SECOND: u64 = 1_000_000_000;
    let unit = |name: &str| match name {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1000),
        "ms" => Some(1_000_000),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hour" | "hours" => Some(3600 * SECOND),
        _ => None,
    };
    quantity(text, unit).ok_or("a time such as 20 (seconds), 1.5s, 100ms, 5m or 1h, or inf")
}

/// A time. A bare number is in seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    nanoseconds(text).map(Duration::from_nanos)
}

/// The first and last port of a range. Port 0 leaves the choice to the system.
pub(crate) fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    if ["", "any", "auto"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok((0, 0));
    }
    let ends = ["-", "–", ":", ".."].into_iter().find_map(|separator| text.split_once(separator));
    let (first, last) = ends.unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok((first, last)),
        _ => Err("a port up to 65535, a rising range such as 5000-5100, or 0 for any"),
    }
}

pub(crate) fn show_switch(on: bool) -> &'static str {
    if on { "on" } else { "off" }
}

/// A size for people to read, in the largest unit that states it exactly: `8 B` or `64 KiB`.
pub fn exact_size(bytes: u64) -> String {
    let (scale, unit) = size_unit(if bytes == 0 { 0 } else { bytes.trailing_zeros() });
    format!("{} {unit}", bytes / scale)
}

/// The same, to about three digits.
pub fn approximate_size(bytes: u64) -> String {
    let (scale, unit) = size_unit(bytes.max(1).ilog2());
    let number = bytes as f64 / scale as f64;
    format!("{number:.*} {unit}", usize::from(scale > 1 && number < 100.0))
}

/// The bytes and the name of the largest unit that is at most two to this power.
fn size_unit(power: u32) -> (u64, &'static str) {
    let at = (power as usize / 10).min(SIZE_UNITS.len() - 1);
    (1 << (10 * at), SIZE_UNITS[at])
}

/// A size as a setting's value: `8`, `64KiB` or `inf`.
pub(crate) fn show_size(bytes: u64) -> String {
    if bytes == u64::MAX { "inf".into() } else { exact_size(bytes).trim_end_matches(" B").replace(' ', "") }
}

pub(crate) fn show_time(nanoseconds: u64) -> String {
    let units = [("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1000)];
    let (name, unit) = units.into_iter().find(|(_, unit)| nanoseconds.is_multiple_of(*unit)).unwrap_or(("ns", 1));
    match nanoseconds {
        0 => "0".into(),
        u64::MAX => "inf".into(),
        _ => format!("{}{name}", nanoseconds / unit),
    }
}

pub(crate) fn show_ports((first, last): (u16, u16)) -> String {
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

/// A TOML string that holds exactly this text, on one line.
pub(crate) fn show_string(text: &str) -> String {
    let escape = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\u{:04X}", u32::from(letter)),
        _ => letter.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// A decimal number times its unit, rounded down. The smallest unit takes no fraction: `8.192` is not 8 bytes.
fn quantity(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.to_lowercase().replace('_', "");
    if matches!(text.as_str(), "inf" | "infinity" | "unlimited") {
        return Some(u64::MAX);
    }
    let name = text.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    let (number, unit) = (text.strip_suffix(name)?, unit(name.trim())?);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if unit == 1 && !fraction.is_empty() {
        return None;
    }
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit.into())? / scale).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_shown_in_the_largest_unit_that_fits() {
        let sizes = [0, 1023, 1024, 1536, 5 << 30, 1 << 50];
        assert_eq!(sizes.map(exact_size), ["0 B", "1023 B", "1 KiB", "1536 B", "5 GiB", "1024 TiB"]);
        assert_eq!(sizes.map(approximate_size), ["0 B", "1023 B", "1.0 KiB", "1.5 KiB", "5.0 GiB", "1024 TiB"]);
        assert_eq!(sizes.map(show_size), ["0", "1023", "1KiB", "1536", "5GiB", "1024TiB"]);
    }
}
