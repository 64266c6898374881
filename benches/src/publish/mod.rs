//! The manual's plots and tables, made from the files in `figures`.
//!
//! In a page, whatever lies between a line `<!-- figures: KIND MACHINE [SET...] -->` and a line `<!-- end -->` is
//! replaced. A table may take several machines, with `+` between them.

mod plot;
mod tables;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use laneway_measure::numbers::median;

use crate::pairs::extremes;
use crate::records::{Record, Sheet};
use crate::{report, tools};

const OPENING: &str = "<!-- figures: ";
const CLOSING: &str = "<!-- end -->";

/// Files, and what each should hold.
type Files = Vec<(PathBuf, String)>;

pub fn run() -> Result<()> {
    for (file, text) in stale()? {
        std::fs::create_dir_all(file.parent().unwrap_or(&file))?;
        std::fs::write(&file, text)?;
        report::line(format_args!("wrote {}", file.display()))?;
    }
    Ok(())
}

fn stale() -> Result<Files> {
    let root = tools::workspace();
    let mut pages = vec![root.join("README.md")];
    for entry in std::fs::read_dir(root.join("docs"))? {
        pages.extend(Some(entry?.path()).filter(|file| file.extension().is_some_and(|it| it == "md")));
    }
    let mut files = Files::new();
    for page in pages {
        let text = fill(&std::fs::read_to_string(&page)?, |order| block(&root, &page, order, &mut files));
        files.push((page.clone(), text.with_context(|| page.display().to_string())?));
    }
    files.retain(|(file, text)| std::fs::read_to_string(file).ok().as_ref() != Some(text));
    Ok(files)
}

fn fill(mut page: &str, mut block: impl FnMut(&str) -> Result<String>) -> Result<String> {
    let mut filled = String::new();
    while let Some((before, rest)) = page.split_once(OPENING) {
        let (order, rest) = rest.split_once(" -->").context("a comment that asks for figures does not end")?;
        let own_end = rest.split_once(CLOSING).filter(|(old, _)| !old.contains(OPENING));
        page = own_end.with_context(|| format!("no {CLOSING} closes {order:?}"))?.1;
        filled += &format!("{before}{OPENING}{order} -->\n{}\n{CLOSING}", block(order)?.trim_end());
    }
    Ok(filled + page)
}

/// What an order stands for. A plot that it shows is added to `files`.
fn block(root: &Path, page: &Path, order: &str, files: &mut Files) -> Result<String> {
    let words: Vec<_> = order.split(' ').collect();
    let [kind, machines, sets @ ..] = &words[..] else { bail!("{order:?} names no machine") };
    let load = |machine| Sheet::load(&root.join(format!("benches/figures/{machine}.csv")));
    let sheets = machines.split('+').map(load).collect::<Result<Vec<_>>>()?;
    let all = sheets.iter().flat_map(|sheet| &sheet.records);
    let mut records: Vec<&Record> = all.filter(|it| sets.is_empty() || sets.contains(&&*it.set)).collect();
    records.sort_by_key(|it| sets.iter().position(|set| *set == it.set));
    let mut show = |name: String, text: String| {
        let folder = if page.parent() == Some(root) { "docs/plots" } else { "plots" };
        files.push((root.join("docs/plots").join(&name), text));
        format!("![{}]({folder}/{name})", plot::TITLE)
    };
    Ok(match *kind {
        _ if records.is_empty() => "Not measured.".into(),
        "hardware" => {
            let pairs = records.iter().map(|it| it.pairs as f64).filter(|&pairs| pairs > 0.0).collect::<Vec<_>>();
            let ([fewest, _], usual, hardware) = (extremes(&pairs), median(pairs).floor(), &sheets[0].hardware);
            format!("{hardware}. Pairs of runs for each figure: {usual} as a rule, and at least {fewest}.")
        }
        "plot" => show(format!("{machines}.svg"), plot::full(&records)),
        "headline" => show("headline.svg".into(), plot::compact(&records)),
        "summary" => tables::summary(&records),
        "rows" => tables::rows(&records),
        "interfaces" => tables::interfaces(&records),
        "rivals" => tables::rivals(&records),
        "losses" => tables::losses(&records),
        _ => bail!("{kind:?} is none of hardware, plot, headline, summary, rows, interfaces, rivals and losses"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_shows_the_current_figures() {
        let files: Vec<_> = stale().unwrap().into_iter().map(|(file, _)| file).collect();
        assert!(files.is_empty(), "`cargo run -p laneway-benches -- --publish` would change {files:?}");
    }

    #[test]
    fn only_the_marked_parts_of_a_page_are_replaced() {
        let fill = |page: &str| fill(page, |order| Ok(order.to_uppercase()));
        let page = |first, second| {
            format!("a\n<!-- figures: x y -->\n{first}{CLOSING}\nb\n<!-- figures: z -->\n{second}{CLOSING}\nc")
        };
        assert_eq!(fill(&page("old\n", "")).unwrap(), page("X Y\n", "Z\n"));
        assert!(fill("<!-- figures: x -->\nthe rest of the page").is_err());
        assert!(fill("<!-- figures: x -->\nprose\n<!-- figures: y -->\n<!-- end -->").is_err());
    }
}
