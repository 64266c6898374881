//! Every fenced block and every link in the manual.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{laneway, run};

/// The crates whose doctests take in pages.
const DOCTESTS: [&str; 2] = ["src/lib.rs", "collectives/src/lib.rs"];
/// What starts the command, in a checkout and elsewhere.
const STARTS: [&str; 3] = [" cargo run --release -- ", " target/release/laneway ", " laneway "];
/// Folders of the checkout whose scripts the manual runs.
const SCRIPTS: [&str; 5] = [".ci/", "benches/", "fuzz/", "tests/", "tools/"];

type Verdict = Result<(), String>;

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(checkout(path)).unwrap()
}

fn pages() -> Vec<String> {
    let names = fs::read_dir(checkout("docs")).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.ends_with(".md")).map(|name| format!("docs/{name}")).chain(["README.md".into()]).collect()
}

/// Requires success, with no warning.
fn accepts(command: &mut Command) -> Verdict {
    let ended = run(command);
    if ended.code == Some(0) && !ended.stderr.to_lowercase().contains("warn") { Ok(()) } else { Err(ended.stderr) }
}

fn check_block(page: &str, language: &str, code: &str) -> Verdict {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, code).unwrap();
    match language {
        "rust" | "rust,no_run" if DOCTESTS.iter().any(|it| read(it).contains(&format!("../{page}\")]"))) => Ok(()),
        "rust" | "rust,no_run" => Err(format!("no doctest takes in this page; add it to {}", DOCTESTS[0])),
        "c" => {
            let includes =
                ["bindings/c/include", "plugin-api/include"].map(|it| format!("-I{}", checkout(it).display()));
            accepts(
                Command::new("cc").args(["-fsyntax-only", "-Wall", "-Wextra", "-xc"]).args(includes).arg(file.path()),
            )
        }
        "python" => accepts(Command::new("python3").args(["-m", "ast"]).arg(file.path())),
        "toml" => accepts(laneway("config --check").arg(file.path())),
        "sh" => {
            accepts(Command::new("bash").arg("-n").arg(file.path()))?;
            code.replace("\\\n", " ").lines().try_for_each(check_command)
        }
        // A diagram, or what a program prints.
        "text" | "mermaid" => Ok(()),
        _ => Err(format!("nothing checks a block of {language:?}")),
    }
}

/// Checks the flags, the settings and the scripts that a line of shell names, and runs none of it.
fn check_command(line: &str) -> Verdict {
    let line = format!(" {} ", line.split(" #").next().unwrap()).replace(['"', '\''], "");
    for word in line.split_whitespace().filter(|word| !word.contains('$')) {
        let setting =
            word.split_once('=').filter(|(name, _)| name.starts_with("LANEWAY_") && *name != "LANEWAY_CONFIG");
        if let Some((name, value)) = setting {
            accepts(laneway("config").env(name, value))?;
        } else if SCRIPTS.iter().any(|folder| word.starts_with(folder)) && !checkout(word).exists() {
            return Err(format!("there is no {word}"));
        }
    }
    let Some((_, rest)) =
        STARTS.iter().find_map(|start| line.split_once(start)).filter(|_| !line.contains("cargo add"))
    else {
        return Ok(());
    };
    let is_argument = |word: &&str| *word != "--" && !word.starts_with(['|', '>', '&', ';']) && !word.starts_with("2>");
    // The parser judges all that comes before it prints the help.
    accepts(laneway("").args(rest.split_whitespace().take_while(is_argument)).arg("--help"))
}

fn check_link(page: &str, target: &str) -> Verdict {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { checkout(page) } else { checkout(page).with_file_name(file) };
    let anchor_of = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    let has_anchor = |text: String| text.lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor);
    let is_there = if anchor.is_empty() { path.exists() } else { fs::read_to_string(&path).is_ok_and(has_anchor) };
    if is_there || target.contains("://") { Ok(()) } else { Err(format!("the link to {target} leads nowhere")) }
}

/// What is wrong with a page.
fn faults(page: &str, text: &str) -> Vec<String> {
    let parts: Vec<_> = text.split("```").collect();
    let blocks = parts.iter().skip(1).step_by(2).map(|block| {
        let (language, code) = block.split_once('\n').unwrap_or((block, ""));
        check_block(page, language, code).map_err(|fault| format!("{fault}\n{code}"))
    });
    let links = parts.iter().step_by(2).flat_map(|prose| prose.split("](").skip(1));
    let links = links.map(|rest| check_link(page, rest.split(')').next().unwrap()));
    blocks.chain(links).filter_map(Result::err).map(|fault| format!("{page}: {fault}")).collect()
}

#[test]
fn every_block_and_link_is_checked_and_right() {
    let faults: Vec<_> = pages().iter().flat_map(|page| faults(page, &read(page))).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_kind_of_mistake_in_a_page_is_noticed() {
    for (text, fault) in [
        ("```\nanything\n```", "nothing checks"),
        ("```rust,ignore\nanything\n```", "nothing checks"),
        ("```rust\nanything\n```", "no doctest"),
        ("```c\n#include <laneway.h>\nint main(void) { return laneway_open(); }\n```", "laneway_open"),
        ("```toml\nmax_rail = 2\n```", "did you mean"),
        ("```sh\nif true\n```", "syntax error"),
        ("```sh\nlaneway perf --sizes 8\n```", "--sizes"),
        ("```sh\ncargo run --release -- perf --size 8x\n```", "8x"),
        ("```sh\nLANEWAY_NOTHING_AT_ALL=1 ./app\n```", "no setting"),
        ("```sh\ntools/absent\n```", "there is no"),
        ("[a page](absent.md)", "leads nowhere"),
        ("[a heading](guide.md#absent)", "leads nowhere"),
    ] {
        let found = faults("docs/absent.md", text);
        assert!(found.len() == 1 && found[0].contains(fault), "{text}: {found:?}");
    }
}
