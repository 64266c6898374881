//! `frozen/` holds version 1 as it was released. Never change it: what fails here would fail for those who built on it.

use laneway_install_tests::read;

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

/// A header's types, functions and numbers, without comments or layout.
fn declarations(header: &str) -> Vec<String> {
    let code: String = header.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, code)| code)).collect();
    let (mut found, mut open) = (Vec::new(), String::new());
    for line in code.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        match line[..] {
            ["#define", _, number]
                if number.ends_with(|last: char| last.is_ascii_hexdigit() || "u)".contains(last)) =>
            {
                found.push(line.join(" "));
            }
            [first, ..] if !open.is_empty() || first == "typedef" || line.iter().any(|word| is_function(word)) => {
                open += &(line.join(" ") + " ");
                if open.ends_with("; ") && open.matches('{').count() == open.matches('}').count() {
                    found.push(std::mem::take(&mut open));
                }
            }
            _ => {}
        }
    }
    found
}

fn is_function(word: &str) -> bool {
    word.trim_start_matches('*').starts_with("laneway_") && word.contains('(') && !word.contains('#')
}

/// The declarations of `old` that `new` has dropped or changed.
fn broken(old: &str, new: &str) -> Vec<String> {
    let new = declarations(new);
    let is_kept = |old: &String| {
        let may_grow = GROWING.iter().any(|name| old.starts_with(&format!("typedef struct {name} ")));
        let start = old.split('}').next().unwrap();
        old.contains("LWP_MINOR") || new.iter().any(|new| new == old || (may_grow && new.starts_with(start)))
    };
    declarations(old).into_iter().filter(|old| !is_kept(old)).collect()
}

#[test]
fn the_headers_keep_every_declaration_of_version_1() {
    for (name, folder) in [("laneway_plugin.h", "plugin-api"), ("laneway.h", "bindings/c")] {
        let (old, new) = (read(&format!("tests/install/frozen/{name}")), read(&format!("{folder}/include/{name}")));
        assert_eq!(broken(&old, &new), [""; 0]);
    }
}

#[test]
fn the_comparison_allows_growth_at_the_end_and_nothing_else() {
    let old = read("tests/install/frozen/laneway_plugin.h") + &read("tests/install/frozen/laneway.h");
    for (was, is, breaks) in [
        ("} lwp_table;", "int later;\n} lwp_table;", 0),
        ("LWP_MINOR 0", "LWP_MINOR 1", 0),
        ("} lwp_span;", "int later;\n} lwp_span;", 1),
        ("uint64_t piece_size;", "uint32_t piece_size;", 1),
        ("LWP_CODE_DENIED (-10)", "LWP_CODE_DENIED (-11)", 1),
        ("*laneway_version(void)", "*laneway_version(int)", 1),
        ("laneway_status laneway_fence(", "void laneway_fence(", 1),
    ] {
        assert!(old.contains(was), "{was}");
        assert_eq!(broken(&old, &old.replace(was, is)).len(), breaks, "{is}");
    }
}

#[test]
fn the_plugin_of_version_1_carries_every_operation() {
    crate::carries_every_operation(
        &read("tests/install/frozen/laneway_plugin.h"),
        &read("tests/install/frozen/unix.c"),
    );
}
