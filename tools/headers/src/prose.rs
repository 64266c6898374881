//! Rustdoc in C's terms.

use crate::model::{Interface, Item, Shape};

/// How the traits' answers cross the table. Earlier entries are replaced first.
const PHRASES: &[(&str, &str)] = &[
    (
        "returns the ticket to fetch it with, or `None` for busy. Always pending.",
        "sets the ticket to fetch it with. Answers pending or busy.",
    ),
    ("answers `None` for busy", "answers busy"),
    ("`Some` means", "Done means"),
    ("`None` means", "Pending means"),
    ("A placement gives", "A placement sets `*moved` to"),
    ("After [`Armed::Asleep`]", "After done"),
    ("Returns the one bound.", ""),
    (" [`Events`](crate::Events) says what each kind means.", ""),
    ("The C form of a [`Setting`](crate::Setting)", "A setting in the plugin's table of the config file"),
    ("The C form of a [`Device`](crate::Device)", "One device"),
    ("[`Events::sent`]", "[`Event::SENT`]"),
    ("`unplaced` counts", "`value` counts"),
    ("The oldest `frames` of those", "The oldest `value` frames of those"),
    (
        "`listener` is zero if it came by the port's own address.\n`peer`",
        "The head's first word is its listener, or zero if it came by the port's own address. `data`",
    ),
    ("relay `message`", "relay `data`"),
    ("this version's `T`", "this version's"),
    ("# Safety\n", ""),
];

impl Interface {
    /// An item's docs. A kind of event has those of the method that reports it.
    pub fn docs_of(&self, item: &Item) -> String {
        let reporter = format!("{}s::{}", item.owner.as_deref().unwrap_or_default(), item.name.to_lowercase());
        self.prose(self.contracts.get(&reporter).unwrap_or(&item.docs))
    }

    /// Docs that begin with a link to a method get its contract, followed by what they add.
    pub fn prose(&self, docs: &str) -> String {
        let cited = link_at(docs).and_then(|(_, target, rest)| Some((self.contracts.get(target)?, rest)));
        let mut text = match cited {
            Some((contract, ".")) => contract.clone(),
            Some((contract, rest)) => match rest.strip_prefix(". ") {
                Some(sentences) => format!("{contract}\n\n{sentences}"),
                None => {
                    let (first, later) = contract.split_once('.').unwrap_or((contract, ""));
                    format!("{first}{rest}{later}")
                }
            },
            None => docs.into(),
        };
        for (rust, c) in PHRASES {
            text = text.replace(rust, c);
        }
        let (mut plain, mut rest) = (String::new(), text.as_str());
        while let Some(start) = rest.find('[') {
            plain += &rest[..start];
            match link_at(&rest[start..]) {
                Some((label, target, after)) => {
                    plain += &if label.starts_with('`') { self.reference(target) } else { label.into() };
                    rest = after;
                }
                None => (plain, rest) = (plain + "[", &rest[start + 1..]),
            }
        }
        plain + rest
    }

    /// What C calls a linked item.
    fn reference(&self, target: &str) -> String {
        let (owner, name) = target.rsplit_once("::").map_or((None, target), |(owner, name)| (Some(owner), name));
        match self.items.iter().find(|item| item.name == name && item.owner.as_deref() == owner) {
            Some(Item { shape: Shape::Namespace, .. }) => format!("{}_*", self.type_name(name).to_uppercase()),
            Some(item) => self.name_of(item),
            None if owner.is_none() && name == name.to_uppercase() => format!("{}_{name}", self.prefix.to_uppercase()),
            None => format!("`{name}`"),
        }
    }
}

/// The label and the target of the link that `text` begins with, and what follows it.
fn link_at(text: &str) -> Option<(&str, &str, &str)> {
    let (label, rest) = text.strip_prefix('[')?.split_once(']')?;
    let (target, rest) = match rest.strip_prefix('(') {
        Some(rest) => rest.split_once(')')?,
        None => (label.strip_prefix('`')?.strip_suffix('`')?, rest),
    };
    // Modules are in lower case, and types are not.
    let mut target = target;
    while let Some((_, inner)) = target.split_once("::").filter(|_| target.starts_with(char::is_lowercase)) {
        target = inner;
    }
    Some((label, target, rest))
}

/// Joins words into lines of at most 120 columns. `first` leads the first line, and `later` the others.
pub fn wrap<'a>(first: &str, later: &str, words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < 118 => *line += &format!(" {word}"),
            Some(_) => lines.push(format!("{later}{word}")),
            None => lines.push(format!("{first}{word}")),
        }
    }
    lines
}
