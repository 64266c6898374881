//! The two headers, and a plugin that was written against the first release.

use laneway_install_tests::read;

use crate::common::carries_every_operation;
use crate::record::{Lines, assert_judges, hold, sample};
use crate::text::{members, one_line, split, without};

const LIBRARY: &str = "bindings/c/include/laneway.h";
const PLUGIN: &str = "plugin-api/include/laneway_plugin.h";

/// The structures that say how long they are, or that cross only in arrays with a stride.
const GROWING: [&str; 10] = [
    "lwp_table",
    "lwp_host",
    "lwp_event",
    "lwp_device",
    "lwp_capability",
    "lwp_setting",
    "lwp_value",
    "lwp_piece",
    "lwp_reduction",
    "laneway_options",
];

/// A header's macros, types and functions. A structure that may grow has a line for each field, with its place.
fn declarations(header: &str) -> Lines {
    let code = without(header, "/*", "*/").replace("\\\n", "");
    let code = without(&without(&code, "extern \"C\" {", "\n"), "#ifdef __cplusplus\n}", "\n");
    let (macros, code): (Vec<_>, Vec<_>) = code.lines().partition(|line| line.starts_with('#'));
    let is_promised = |line: &&str| line.starts_with("#define") && !line.contains("#define LWP_MINOR");
    let mut lines: Lines = macros.into_iter().filter(is_promised).map(one_line).collect();
    for declaration in split(&one_line(&code.join(" ")), ';').into_iter().filter(|it| !it.starts_with("LWP_HAS_SIZE")) {
        match members(declaration, ';').filter(|(head, _)| GROWING.iter().any(|name| head.ends_with(name))) {
            Some((head, fields)) => lines.extend((0..).zip(fields).map(|(at, it)| format!("{head} {at:02}: {it}"))),
            None => drop(lines.insert(declaration.into())),
        }
    }
    lines
}

#[test]
fn the_headers_keep_every_declaration() {
    hold("c-library.txt", &declarations(&read(LIBRARY)));
    hold("c-plugin.txt", &declarations(&read(PLUGIN)));
}

#[test]
fn a_header_may_grow_at_the_end_and_in_no_other_way() {
    let breaking = [
        ("} lwp_span;", "int later;\n} lwp_span;"),
        ("uint64_t piece_size;", "int sooner;\nuint64_t piece_size;"),
        ("uint64_t piece_size;", "uint32_t piece_size;"),
        ("LWP_CODE_DENIED (-10)", "LWP_CODE_DENIED (-11)"),
        ("*laneway_version(void)", "*laneway_version(int)"),
        ("laneway_status laneway_fence(", "void laneway_fence("),
        ("#define LWP_AT(", "#define LWP_ENTRY("),
    ];
    let harmless = [("} lwp_table;", "int later;\n} lwp_table;"), ("LWP_MINOR ", "LWP_MINOR 1"), ("Success.", "Good.")];
    assert_judges(declarations, &(read(PLUGIN) + &read(LIBRARY)), &breaking, &harmless);
}

#[test]
fn a_plugin_for_the_first_header_carries_every_operation() {
    let source = sample("unix.c", || read("examples/plugins/unix/unix.c"));
    carries_every_operation(&sample("laneway_plugin.h", || read(PLUGIN)), &source);
}
