//! Sizes and times as people type and read them.

use std::time::Duration;

use laneway_config::forms;
pub use laneway_config::forms::{approximate_size as approximate, exact_size as display};

/// An alias, so that clap reads the whole list from one argument.
pub type Sizes = Vec<usize>;

/// Reads one size, in the forms of the settings.
fn parse(text: &str) -> Result<usize, String> {
    match forms::size(text.trim()) {
        Ok(bytes) if bytes <= 1 << 48 => Ok(bytes as usize),
        Ok(_) => Err(format!("{text:?} is more than any machine's memory")),
        Err(_) => Err(format!("{text:?} is not a size; expected one such as 8, 64k or 1MiB, or a range such as 8..1M")),
    }
}

/// Reads sizes and ranges with commas between them. A range doubles from its first size, and includes its last.
pub fn parse_list(text: &str) -> Result<Sizes, String> {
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
    let time = forms::duration(text.trim()).ok().filter(|time| (1..u64::MAX.into()).contains(&time.as_nanos()));
    time.ok_or_else(|| "expected a time above zero, such as 0.5, 100ms or 2m".into())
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
}
