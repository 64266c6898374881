//! `laneway manual`: the manual pages and the shell completions, for packages.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

/// Where each shell looks, below a `share` folder.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "laneway"),
    (Shell::Fish, "fish/vendor_completions.d", "laneway.fish"),
    (Shell::Zsh, "zsh/site-functions", "_laneway"),
];

#[derive(clap::Args)]
pub struct Options {
    /// The folder to write in, such as /usr/local/share
    share: PathBuf,
}

pub fn run(options: &Options, command: Command) -> Result<()> {
    write(&options.share, command).with_context(|| format!("cannot write in {:?}", options.share))
}

fn write(share: &Path, command: Command) -> io::Result<()> {
    let made = |folder| fs::create_dir_all(share.join(folder)).map(|()| share.join(folder));
    for (shell, folder, file) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), "laneway", &mut script);
        fs::write(made(folder)?.join(file), script)?;
    }
    clap_mangen::generate_to(command, made("man/man1")?)
}
