//! What programs and scripts find in the archive: its files, their symbols, and the command's flags and JSON keys.

use laneway_install_tests::{Folder, installed};
use serde_json::Value;

use crate::record::{Lines, hold};

/// Runs that are quick, and print the same keys on any host.
const RUNS: [&str; 8] = [
    "info",
    "config",
    "config --check laneway.toml",
    "doctor",
    "explain --transport mm",
    "conform self --case frames",
    "perf tag_lat --transport mm --size 8 -n 10 --sleep",
    "perf allreduce --size 8 -n 10",
];

fn symbols(folder: &Folder) -> Lines {
    let listing = folder.run(
        r#"cd "$prefix"
        for library in $(find lib -type f -name '*.so*'); do
            nm --dynamic --defined-only --just-symbols "$library" | sed "s|^|${library##*/}: |"
            objdump --private-headers "$library" | sed -n "s|^ *SONAME *|${library##*/}: is named |p"
        done"#,
    );
    listing.lines().map(String::from).collect()
}

/// A command's flags and the words that it takes, and those of the commands below it.
fn flags(folder: &Folder, command: &str) -> Lines {
    let help = folder.run(&format!("{command} -h"));
    let mut lines = Lines::from([command.into()]);
    for line in help.lines().map(str::trim_start).filter(|line| line.starts_with('-')) {
        let usage = line.split("  ").next().unwrap();
        let (names, value) = usage.split_once(" <").map_or((usage, ""), |(names, _)| (names, " VALUE"));
        lines.extend(names.split(", ").map(|name| format!("{command} {name}{value}")));
    }
    let lists = help.split("[possible values: ").skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
    let words = lists.flat_map(|words| words.split(", "));
    lines.extend(words.map(|word| format!("{command} takes {word}")));
    let is_list = |section: &&str| ["Commands:\n", "Collectives:\n"].iter().any(|it| section.starts_with(it));
    let listed = help.split("\n\n").filter(is_list).flat_map(|section| section.lines().skip(1));
    for below in listed.filter_map(|line| line.split_whitespace().next()).filter(|&it| it != "help") {
        lines.extend(flags(folder, &format!("{command} {below}")));
    }
    lines
}

fn keys(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) => fields.iter().flat_map(|(key, it)| keys(&format!("{path}.{key}"), it)).collect(),
        Value::Array(items) => {
            let objects = items.iter().filter(|item| item.is_object());
            objects.flat_map(|item| keys(&format!("{path}[]"), item)).chain([format!("{path}[]")]).collect()
        }
        _ => vec![path.into()],
    }
}

fn json_keys(folder: &Folder) -> Lines {
    folder.write("laneway.toml", "max_rails = 2\n[[cost]]\nplugin = 'mm'\noperation = 'frames'\n");
    let mut lines = Lines::new();
    for run in RUNS {
        // What the doctor makes of this host does not matter here.
        let printed = folder.run(&format!("laneway {run} --json 2>/dev/null || true"));
        assert!(!printed.is_empty(), "laneway {run} --json printed nothing");
        let objects = printed.lines().map(|line| serde_json::from_str(line).unwrap());
        lines.extend(objects.flat_map(|object| keys(&format!("laneway {run}: "), &object)));
    }
    lines
}

#[test]
#[ignore = "needs a release build and binutils"]
fn the_archive_keeps_its_files_symbols_flags_and_keys() {
    let folder = installed();
    let files = folder.run("cd \"$prefix\"; find bin include lib -not -type d");
    hold("archive.txt", &files.lines().map(String::from).collect());
    hold("symbols.txt", &symbols(&folder));
    hold("flags.txt", &flags(&folder, "laneway"));
    hold("json.txt", &json_keys(&folder));
}
