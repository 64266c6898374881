//! From a file's text to its assignments: TOML, in which the quotes round a value may be left out.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use toml::Spanned;

use crate::assignment::{Assignment, Raw, canonical};
use crate::error::{Error, Origin, quoted};
use crate::spelling::{FROM_UCX, is_ucx};

pub(crate) const COST: &str = "cost";

pub(crate) enum Item {
    Setting(Assignment),
    /// One `[[cost]]` table. A key that holds more than a value or a list is kept as an empty one, since a later
    /// version may have such keys.
    Cost(Vec<Assignment>, Origin),
}

/// The file's settings in the order of their lines, and then its costs likewise.
pub(crate) fn items(path: &Path, text: &str) -> Result<Vec<Item>, Error> {
    let repaired;
    let (text, parsed) = match toml::from_str(text) {
        Ok(root) => (text, Ok(root)),
        Err(_) => {
            repaired = with_quotes(text);
            (repaired.as_str(), toml::from_str(&repaired))
        }
    };
    let line_ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line_of = |offset: usize| line_ends.partition_point(|&end| end < offset) + 1;
    let root = parsed.map_err(|error: toml::de::Error| {
        let line = line_of(error.span().map_or(0, |span| span.start).min(text.trim_end().len()));
        let words = text.lines().nth(line - 1).unwrap_or_default().trim();
        let remedy = if text.lines().any(is_ucx) { FROM_UCX } else { "lines are [plugin] or name = value" };
        let words = if may_hold_a_secret(text) { "this line".into() } else { quoted(words) };
        let cause = error.message();
        Origin::Line(path.into(), line).error(format!("cannot read {words}: {cause}; {remedy}"))
    })?;

    let Node::Table(entries) = root else { return Ok(Vec::new()) };
    let origin_of = |name: &Spanned<String>| Origin::Line(path.into(), line_of(name.span().start));
    let (costs, settings): (Entries, Entries) =
        entries.into_iter().partition(|(name, _)| canonical(name.get_ref()) == COST);
    let settings = assignments(leaves(settings), origin_of)?.into_iter().map(Item::Setting);

    let mut tables = Vec::new();
    for (name, node) in costs {
        let wrong =
            || origin_of(&name).error("each cost is a table that starts with [[cost]], in two pairs of brackets");
        let Node::List(nodes) = node else { return Err(wrong()) };
        for node in nodes {
            let Node::Table(keys) = node else { return Err(wrong()) };
            let first = keys.iter().map(|(key, _)| key).min_by_key(|key| key.span().start).unwrap_or(&name).clone();
            let flat =
                |(key, node): (_, Node)| (None, key, if node.is_flat() { node } else { Node::Text(String::new()) });
            tables.push((first, assignments(keys.into_iter().map(flat).collect(), origin_of)?));
        }
    }
    tables.sort_by_key(|(first, _)| first.span().start);
    Ok(settings.chain(tables.into_iter().map(|(first, keys)| Item::Cost(keys, origin_of(&first)))).collect())
}

/// Whether an error should not quote the file. A broken line may be any part of a key's assignment.
fn may_hold_a_secret(text: &str) -> bool {
    text.lines().any(|line| line.split('#').next().is_some_and(|line| line.to_ascii_lowercase().contains("key")))
}

type Entries = Vec<(Spanned<String>, Node)>;

/// A table's name, a name within it, and its value.
type Leaf = (Option<String>, Spanned<String>, Node);

fn leaves(entries: Entries) -> Vec<Leaf> {
    let leaves_of = |(name, node): (Spanned<String>, Node)| match node {
        Node::Table(inner) => inner.into_iter().map(|(key, node)| (Some(name.get_ref().clone()), key, node)).collect(),
        _ => vec![(None, name, node)],
    };
    entries.into_iter().flat_map(leaves_of).collect()
}

fn assignments(
    mut leaves: Vec<Leaf>,
    origin_of: impl Fn(&Spanned<String>) -> Origin,
) -> Result<Vec<Assignment>, Error> {
    leaves.sort_by_key(|(_, name, _)| name.span().start);
    let mut seen = HashMap::new();
    let assignment = |(table, name, node): Leaf| {
        let origin = origin_of(&name);
        let refuse = |problem: &str| origin.error(format!("{} {problem}", quoted(name.get_ref())));
        let given = Assignment::new(table.as_deref(), name.get_ref(), node.into_raw().map_err(refuse)?, origin.clone());
        match seen.insert((given.table.clone(), given.name.clone()), origin.clone()) {
            Some(Origin::Line(_, first)) => {
                Err(refuse(&format!("is already set on line {first}; remove one of the two")))
            }
            _ => Ok(given),
        }
    };
    leaves.into_iter().map(assignment).collect()
}

/// Puts quotes round each bare value, such as `8k` or `[mm, tcp]`. Every line keeps its number.
fn with_quotes(text: &str) -> String {
    let mut in_long_string = false;
    let repair = |line: &str| {
        let repaired = if in_long_string { None } else { line_with_quotes(line) };
        in_long_string ^= (line.matches("\"\"\"").count() + line.matches("'''").count()) % 2 == 1;
        repaired.unwrap_or_else(|| line.into()) + "\n"
    };
    text.lines().map(repair).collect()
}

fn line_with_quotes(line: &str) -> Option<String> {
    // Within a bare value, a `#` starts a comment only after a space.
    let comment = line.match_indices('#').find(|&(at, _)| at == 0 || line[..at].ends_with(char::is_whitespace));
    let (name, value) = line[..comment.map_or(line.len(), |(at, _)| at)].split_once('=')?;
    let value = value.trim();
    if value.is_empty() || value.starts_with('{') || value.contains(['"', '\'', '\\']) {
        return None;
    }
    Some(match value.strip_prefix('[') {
        Some(list) => format!("{name}= [\"{}\"]", list.strip_suffix(']')?.replace(',', "\",\"")),
        None => format!("{name}= \"{value}\""),
    })
}

/// A TOML value. Numbers and switches become text, so that they read as they do from any other source.
enum Node {
    Text(String),
    List(Vec<Node>),
    Table(Entries),
}

impl Node {
    fn is_flat(&self) -> bool {
        match self {
            Node::List(items) => items.iter().all(|item| matches!(item, Node::Text(_))),
            node => matches!(node, Node::Text(_)),
        }
    }

    fn into_raw(self) -> Result<Raw, &'static str> {
        let text = |node| match node {
            Node::Text(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err("has a value that is not UTF-8; save the file as UTF-8")
            }
            Node::Text(text) => Ok(text),
            _ => Err("is nested too deeply; a setting has one value or a list, at the top or under a plugin's [name]"),
        };
        match self {
            Node::List(items) => items.into_iter().map(text).collect::<Result<_, _>>().map(Raw::List),
            node => text(node).map(Raw::One),
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Node, D::Error> {
        input.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a value, a list or a table")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Text(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Text(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        // Debug keeps a point, so that `8.000`, which may mean 8000, is not taken for the whole number 8.
        Ok(Node::Text(format!("{value:?}")))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::Text(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Table)
    }
}
