//! The kinds of memory at the two ends of a transfer.

use std::str::FromStr;

use laneway::Class;
use serde::{Deserialize, Serialize};

/// The first side's memory and the second's, written as `cuda`, `host,cuda` or `cuda:0,cuda:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kinds(pub [Class; 2]);

impl Kinds {
    pub fn are_host(self) -> bool {
        self.0.iter().all(Class::is_host)
    }
}

impl FromStr for Kinds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Kinds, &'static str> {
        let (first, second) = text.split_once(',').unwrap_or((text, text));
        let classes = class(first).zip(class(second)).map(|classes| Kinds(classes.into()));
        classes.ok_or("expected a kind of memory such as host, cuda or cuda:1, or one for each side, as in host,cuda")
    }
}

fn class(text: &str) -> Option<Class> {
    let (kind, device) = text.trim().split_once(':').unwrap_or((text.trim(), "0"));
    let class = Class::named(&kind.to_ascii_lowercase()).on(device.parse().ok()?);
    let is_name =
        (1..=class.kind.len()).contains(&kind.len()) && kind.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    (is_name && class.device != Class::ANY_DEVICE && (!class.is_host() || class.device == 0)).then_some(class)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_kind_serves_both_sides_and_nonsense_is_refused() {
        let cuda = Class::named("cuda");
        assert_eq!("cuda".parse(), Ok(Kinds([cuda; 2])));
        assert_eq!("host, CUDA:3".parse(), Ok(Kinds([Class::HOST, cuda.on(3)])));
        for text in ["", "cuda,", "a,b,c", "cuda:", "cuda:-1", "cuda:4294967295", "host:1", "a_name_of_17_bytes", "é"]
        {
            assert!(text.parse::<Kinds>().is_err(), "{text}");
        }
    }
}
