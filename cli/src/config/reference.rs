//! `laneway config --reference`, which writes `docs/settings-reference.md`.

use anyhow::Result;
use laneway::{SettingInfo, Settings};

use crate::output::{self, printable};
use crate::setup;

const HEAD: &str = "\
# Reference of the settings

`laneway config --reference` writes this page from what the core and the plugins declare. [Settings](settings.md) says
where they are read from, and which forms each kind of value takes.

## The core

These go at the top of a file. The variable for `max_rails` is `LANEWAY_MAX_RAILS`.";

/// Covers the built-in plugins and those on the operator's plugin path, and none that merely lie beside the command.
pub fn run() -> Result<()> {
    let operators = setup::operators_settings()?;
    let context = laneway::open_with(setup::with_plugins_of(Settings::default(), &operators))?;
    output::line(HEAD)?;
    table(&Settings::default().describe())?;
    for plugin in context.plugins() {
        let Some(first) = plugin.settings.first() else { continue };
        let (name, key) = (printable(&plugin.name), printable(&first.name));
        let variable = format!("LANEWAY_{name}_{key}").to_ascii_uppercase();
        output::line(format_args!(
            "\n## {name}\n\nThese go under `[{name}]`. The variable for `{key}` is `{variable}`."
        ))?;
        table(&plugin.settings)?;
    }
    Ok(())
}

fn table(settings: &[SettingInfo]) -> Result<()> {
    let cell = |text: &str| printable(text).replace('|', "\\|").replace('<', "\\<");
    output::line("\n| Name | Kind | Default | Meaning |\n|---|---|---|---|")?;
    settings.iter().try_for_each(|it| {
        let default = if it.default.is_empty() { "empty".into() } else { format!("`{}`", cell(&it.default)) };
        output::line(format_args!("| `{}` | {} | {default} | {} |", cell(&it.name), it.kind, cell(&it.help)))
    })
}
