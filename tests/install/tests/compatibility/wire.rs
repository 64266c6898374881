//! The layout of all that crosses to a peer, read from the source: postcard writes fields in order, and variants by place.

use std::fs;
use std::path::{Path, PathBuf};

use laneway_install_tests::{checkout, read};

use crate::record::{Lines, assert_judges, hold};
use crate::text::{between, members, one_line, without};

/// Constants that number a packet, or that a peer must have alike.
fn is_on_the_wire(constant: &str) -> bool {
    let name = constant.split(':').next().unwrap_or_default();
    constant.contains(": Kind = Kind(") || ["MAGIC", "VERSION", "SEAL"].iter().any(|end| name.ends_with(end))
}

fn layouts(source: &str) -> Lines {
    let code = without(&source.replace("pub(crate) ", "").replace("pub(super) ", "").replace("pub ", ""), "//", "\n");
    let constants = between(&code, "const ", ";\n").filter(|it| is_on_the_wire(it));
    let mut lines: Lines = constants.map(|it| format!("const {}", one_line(it))).collect();
    let derived = code.split("#[derive(").skip(1).filter_map(|rest| rest.split_once(")]\n"));
    for (_, rest) in derived.filter(|(traits, _)| traits.contains("erialize")) {
        let ends = ["\n}", ");\n"].into_iter().filter_map(|end| Some(rest.find(end)? + 2));
        let item = one_line(&rest[..ends.min().unwrap()]);
        match members(&item, ',').filter(|(head, _)| head.contains("enum ")) {
            Some((head, variants)) => lines.extend((0..).zip(variants).map(|(at, it)| format!("{head} {at:02}: {it}"))),
            None => drop(lines.insert(item)),
        }
    }
    lines
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => path.extension().filter(|&it| it == "rs").map(|_| path.into()).into_iter().collect(),
    }
}

#[test]
fn every_packet_keeps_its_layout() {
    let plugins = fs::read_dir(checkout("plugins")).unwrap().map(|plugin| plugin.unwrap().path());
    let mut lines = Lines::new();
    for folder in ["collectives", "core", "plugin-api"].map(checkout).into_iter().chain(plugins) {
        let found = sources(&folder.join("src")).into_iter().flat_map(|it| layouts(&fs::read_to_string(it).unwrap()));
        lines.extend(found.map(|line| format!("{}: {line}", folder.file_name().unwrap().display())));
    }
    hold("wire.txt", &lines);
}

#[test]
fn a_packet_may_gain_a_last_variant_and_nothing_else() {
    let source = "const VERSION: u8 = 1;\nconst PUT: Kind = Kind(4);\n\
        #[derive(Serialize)]\npub struct A {\n    /// Words.\n    pub x: u64,\n    y: u64,\n}\n\
        #[derive(Deserialize)]\nenum B {\n    C,\n    D { z: u8 },\n}\n";
    let breaking = [
        ("= 1", "= 2"),
        ("Kind(4)", "Kind(7)"),
        ("x: u64,\n    y: u64", "y: u64,\n    x: u64"),
        ("y: u64,", "y: u64, later: u8,"),
        ("y: u64,", "#[serde(with = \"fixint\")] y: u64,"),
        ("C,", "Sooner, C,"),
        ("z: u8", "z: u16"),
    ];
    assert_judges(layouts, source, &breaking, &[("z: u8 },", "z: u8 }, Later,"), ("Words", "Others"), ("pub x", "x")]);
    assert!(layouts(&read("core/src/wire/control.rs")).contains("enum Control 00: Start"));
}
