//! The Rust API, as rustdoc's pages show it. They follow re-exports, leave out what is hidden, and need no nightly.

use std::fs;
use std::path::Path;

use crate::record::{Lines, assert_judges, hold};
use crate::text::{between, members, one_line, split, without};

const CRATES: [&str; 4] = ["laneway", "laneway_collectives", "laneway_conformance", "laneway_plugin_api"];
/// Other projects' types, of which only the re-export is Laneway's to keep.
const FOREIGN: [&str; 2] = ["bf16", "f16"];
/// Traits that no user names, or that the compiler or `abi_stable` implement for their own ends.
const INCIDENTAL: [&str; 7] =
    ["Drop ", "Freeze ", "GetStaticEquivalent_ ", "StableAbi ", "StructuralPartialEq ", "UnsafeUnpin ", "UnwindSafe "];

/// Code without its markup, its comments and the names of a function's parameters.
fn plain(html: &str) -> String {
    let html = without(&html.replace("<div", " <div").replace("</div>", " "), "<summary", "</summary>");
    let code = without(&html, "<", ">").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&");
    let code = one_line(&without(&code.replace("&#39;", "'").replace("&quot;", "\"").replace('ⓘ', ""), "//", "\n"));
    // A function's name, generics and parameters have no space between them.
    let call = split(&code, ' ').into_iter().skip_while(|&word| word != "fn").nth(1);
    let Some(list) = call.and_then(|call| call.strip_suffix(')')).map(parameters) else { return code };
    let types: Vec<_> = split(list, ',').into_iter().map(|it| it.split_once(": ").map_or(it, |it| it.1)).collect();
    code.replacen(&format!("({list})"), &format!("({})", types.join(", ")), 1)
}

/// What follows the last bracket that is left open.
fn parameters(call: &str) -> &str {
    let mut tails = call.rmatch_indices('(').map(|(at, _)| &call[at + 1..]);
    tails.find(|tail| tail.matches('(').count() == tail.matches(')').count()).unwrap_or_default()
}

/// A declaration on one line, or else on one for each member if more may be added without harm.
fn declaration(code: String) -> Vec<String> {
    const PRIVATE: &str = "/* private fields */";
    /// The ABI's tables state their size, and grow at their end. The header's record holds their order.
    const SIZE: &str = "pub size: u32";
    let code = code.replace(&format!("({PRIVATE});"), &format!(" {{ {PRIVATE} }}"));
    match members(&code, ',').map(|(head, members)| (head.trim_end_matches(','), members)) {
        Some((head, _)) if head.contains("trait ") => vec![head.into()],
        Some((head, members))
            if head.starts_with("#[non_exhaustive]") || [PRIVATE, SIZE].iter().any(|it| members.contains(it)) =>
        {
            let public = members.into_iter().filter(|&member| member != PRIVATE);
            public.map(|member| format!("has {member}")).chain([format!("{head} {{ .. }}")]).collect()
        }
        _ if code.starts_with("pub const MINOR:") => code.split(" =").take(1).map(String::from).collect(),
        _ => vec![code],
    }
}

/// The facts on one item's page.
fn facts(page: &str) -> Lines {
    let mut lines: Lines =
        between(page, "<pre class=\"rust item-decl\">", "</pre>").take(1).map(plain).flat_map(declaration).collect();
    let mut required = Vec::new();
    for (heading, section) in page.split("<h2 id=\"").skip(1).filter_map(|section| section.split_once('"')) {
        let items = |html| between(html, "<h4 class=\"code-header\">", "</h4>").map(plain);
        let blocks = section.split("<h3 class=\"code-header\">").skip(1).filter_map(|block| block.split_once("</h3>"));
        let blocks = blocks.map(|(head, body)| (plain(head), body));
        match heading {
            "blanket-implementations" | "aliased-type" => break,
            "implementations" => {
                lines.extend(blocks.flat_map(|(head, body)| items(body).map(move |it| format!("{head} {{ {it} }}"))));
            }
            "trait-implementations" | "synthetic-implementations" | "foreign-impls" => {
                let is_promised = |head: &str| !head.contains('!') && !INCIDENTAL.iter().any(|it| head.contains(it));
                for (head, body) in blocks.filter(|(head, _)| is_promised(head)) {
                    let types = items(body).filter(|it| it.starts_with("type ")).map(|it| format!(" {{ {it} }}"));
                    lines.insert(head + &types.collect::<String>());
                }
            }
            _ if heading.starts_with("required-") => required.extend(items(section)),
            _ if heading.starts_with("provided-") => lines.extend(items(section).map(|it| format!("provides {it}"))),
            _ => {}
        }
    }
    // All on one line, since another would break every implementation.
    if lines.iter().any(|line| line.contains("trait ")) {
        lines.insert(format!("requires {{ {} }}", required.join("; ")));
    }
    lines
}

fn api(folder: &Path) -> Lines {
    let page = |name: &str| fs::read_to_string(folder.join(name)).expect("`cargo doc` has run");
    let mut lines = Lines::new();
    let (all, index) = (page("all.html"), page("index.html"));
    let listed = between(all.split_once("id=\"main-content\"").unwrap().1, "<li><a href=\"", "</a>");
    for (file, name) in listed.filter_map(|link| link.split_once("\">")) {
        let facts = if FOREIGN.contains(&name) { ["re-exported".into()].into() } else { facts(&page(file)) };
        lines.extend(facts.iter().map(|fact| format!("{name}: {fact}")));
    }
    lines.extend(between(&index, "<code>pub use ", "</code>").map(|path| format!("pub use {}", plain(path))));
    lines
}

#[test]
#[ignore = "needs the pages of `cargo doc`"]
fn the_crates_keep_every_item() {
    let pages = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("doc");
    for name in CRATES {
        hold(&format!("rust-{}.txt", name.replace('_', "-")), &api(&pages.join(name)));
    }
}

#[test]
fn an_item_may_gain_only_what_breaks_no_user() {
    let page = |declaration: &str, rest: &str| format!("<pre class=\"rust item-decl\">{declaration}</pre>{rest}");
    let method = |code: &str| format!("<h4 class=\"code-header\">{code}</h4>");
    let block = |heading: &str, head: &str| format!("<h2 id=\"{heading}\"><h3 class=\"code-header\">{head}</h3>");

    let methods = block("implementations", "impl E") + &method("pub fn run(self, times: u8) -&gt; bool");
    let open = page("#[non_exhaustive] pub enum E { A, B(u8), }", &methods);
    let open = open + &block("synthetic-implementations", "impl Send for E");
    let breaking = [("A, ", ""), ("B(u8)", "B(u16)"), ("times: u8", "times: u16"), ("bool", "u8"), ("Send", "!Send")];
    assert_judges(facts, &open, &breaking, &[("A, ", "A, C, "), ("times:", "count:")]);

    let closed = [("x: u8", "x: u8, pub y: u8"), ("x: u8", "x: u8, /* private fields */")];
    assert_judges(facts, &page("pub struct S { pub x: u8 }", ""), &closed, &[]);
    assert_judges(facts, &page("pub enum E { A }", ""), &[("A", "A, B"), ("pub", "#[non_exhaustive] pub")], &[]);

    let (required, provided) = (method("fn must(self)"), method("fn may(self)"));
    let methods = format!("<h2 id=\"required-methods\">{required}<h2 id=\"provided-methods\">{provided}");
    let (more_required, more_provided) =
        (required.clone() + &method("fn new()"), provided.clone() + &method("fn new()"));
    let breaking = [(&*required, &*more_required), (&provided, ""), ("T {", "T: Sync {")];
    assert_judges(facts, &page("pub trait T { }", &methods), &breaking, &[(&provided, &more_provided)]);
}
