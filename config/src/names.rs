//! Lists that allow and deny transports or devices.

use std::cell::OnceCell;
use std::fmt;

use glob::Pattern;

use crate::assignment::{canonical, is_quote};
use crate::subnets;

/// Which transports or devices may be used. The default allows all.
///
/// `mm,tcp` allows those alone, `^tcp` all but that, and `mlx5_*,^mlx5_2` the first less the second. A `^` before the
/// first name denies every name in the list, as in UCX. Letter case does not matter. A subnet stands for the
/// interfaces that had an address in it when the list was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameList {
    /// Whether whatever is not denied is allowed.
    all: bool,
    allowed: Vec<Name>,
    denied: Vec<Name>,
}

/// An item of a list, and what it matches.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Name {
    text: String,
    patterns: Vec<Pattern>,
}

impl From<Pattern> for Name {
    fn from(pattern: Pattern) -> Name {
        Name { text: pattern.as_str().into(), patterns: vec![pattern] }
    }
}

impl Default for NameList {
    fn default() -> NameList {
        NameList { all: true, allowed: Vec::new(), denied: Vec::new() }
    }
}

impl NameList {
    /// Whether `name` may be used.
    pub fn allows(&self, name: &str) -> bool {
        (self.all || covers(&self.allowed, name)) && !covers(&self.denied, name)
    }

    /// Whether `name` is allowed and was asked for, by its name or by a pattern other than `all`.
    pub fn names(&self, name: &str) -> bool {
        covers(&self.allowed, name) && !covers(&self.denied, name)
    }

    pub(crate) fn of_transports(text: &str) -> Result<NameList, &'static str> {
        let plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        NameList::parse(text, |name| Pattern::new(&canonical(name)).ok().filter(|_| plain(name)).map(Name::from))
            .ok_or("all, or plugins' names such as mm,tcp, with ^ before those to deny")
    }

    pub(crate) fn of_devices(text: &str) -> Result<NameList, &'static str> {
        let addresses = OnceCell::new();
        let name = |text: &str| {
            let Some(subnet) = subnets::parse(text) else { return Pattern::new(text).ok().map(Name::from) };
            let all = addresses.get_or_init(subnets::addresses).as_ref().ok()?;
            let within = all.iter().filter(|(address, _)| subnet.contains(address));
            Some(Name { text: text.into(), patterns: within.filter_map(|(_, interface)| literal(interface)).collect() })
        };
        NameList::parse(text, name).ok_or_else(|| match addresses.get() {
            Some(Err(_)) => "names and patterns alone, since this process cannot list the interfaces' addresses",
            _ => "all, or names and patterns such as eth0,mlx5_[0-3]:1 or 10.0.0.0/8, with ^ before those to deny",
        })
    }

    /// Allows one device, whatever its name holds.
    pub(crate) fn exactly(name: &str) -> NameList {
        NameList { all: false, allowed: literal(name).map(Name::from).into_iter().collect(), denied: Vec::new() }
    }

    pub(crate) fn allowed(&self) -> impl Iterator<Item = &str> {
        self.allowed.iter().map(|name| name.text.as_str())
    }

    pub(crate) fn denied(&self) -> impl Iterator<Item = &str> {
        self.denied.iter().map(|name| name.text.as_str())
    }

    fn parse(text: &str, read: impl Fn(&str) -> Option<Name>) -> Option<NameList> {
        let items = items(text)?;
        let &(denies_each, _) = items.first()?;
        let mut list = NameList { all: denies_each, ..NameList::default() };
        for (denied, name) in &items {
            match (*denied, matches!(name.as_str(), "all" | "*")) {
                (false, true) => list.all = true,
                (true, true) => list.denied.push(Pattern::new("*").ok()?.into()),
                (false, false) if !denies_each => list.allowed.push(read(name)?),
                (_, false) => list.denied.push(read(name)?),
            }
        }
        Some(list)
    }
}

/// Cuts a list into names in lower case, each with whether a `^` came before it. Fails on a `^` with no name.
pub(crate) fn items(text: &str) -> Option<Vec<(bool, String)>> {
    let (mut items, mut name) = (Vec::new(), String::new());
    let (mut denied, mut in_brackets) = (false, false);
    for letter in text.chars().filter(|&letter| !is_quote(letter)).chain([' ']) {
        in_brackets = letter == '[' || (in_brackets && letter != ']');
        match letter {
            '^' if name.is_empty() => denied = true,
            '^' if name.ends_with('[') => name.push('!'),
            '^' => return None,
            ',' if in_brackets => name.push(letter),
            _ if letter == ',' || letter == ';' || letter.is_whitespace() => {
                if !name.is_empty() {
                    items.push((std::mem::take(&mut denied), std::mem::take(&mut name)));
                }
            }
            _ => name.push(letter.to_ascii_lowercase()),
        }
    }
    (!denied).then_some(items)
}

fn literal(name: &str) -> Option<Pattern> {
    Pattern::new(&Pattern::escape(&name.to_ascii_lowercase())).ok()
}

/// Whether an item matches the name, or the adapter of which it names a port.
fn covers(items: &[Name], name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let adapter = name.split_once(':').map_or(name.as_str(), |(adapter, _port)| adapter);
    items.iter().flat_map(|item| &item.patterns).any(|pattern| pattern.matches(&name) || pattern.matches(adapter))
}

impl fmt::Display for NameList {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let only_denies = self.allowed.is_empty() && !self.denied.is_empty();
        let all = (self.all && !only_denies).then_some("all");
        let allowed = all.into_iter().chain(self.allowed()).map(String::from);
        let items: Vec<_> = allowed.chain(self.denied().map(|name| format!("^{name}"))).collect();
        out.write_str(&items.join(","))
    }
}
