//! Errors for a command line that was probably meant for a collective.

use std::ffi::OsStr;

use anyhow::{Result, ensure};
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, Command, ValueEnum};

use super::job::Test;
use crate::output::Usage;

/// Reads the name of a test. Its error lists the collectives too.
#[derive(Clone)]
pub struct TestName;

impl TypedValueParser for TestName {
    type Value = Test;

    fn parse_ref(&self, command: &Command, argument: Option<&Arg>, value: &OsStr) -> Result<Test, clap::Error> {
        EnumValueParser::new().parse_ref(command, argument, value).map_err(|mut error| {
            let collectives: Vec<_> = command.get_subcommands().map(Command::get_name).collect();
            let tip = format!("a collective's name comes before any flag, and is one of {}", collectives.join(", "));
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            error
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Test::value_variants().iter().filter_map(Test::to_possible_value)))
    }
}

// Clap reports an unknown flag before a wrong name, so these have to be known.
#[derive(clap::Args)]
pub struct CollectiveFlags {
    #[arg(long, hide = true)]
    ranks: Option<String>,
    #[arg(long, hide = true)]
    launched: bool,
    #[arg(long, hide = true)]
    in_place: bool,
}

impl CollectiveFlags {
    pub fn refuse(&self) -> Result<()> {
        let text = "--ranks, --launched and --in-place are for collectives, as in `laneway perf allreduce --ranks 4`";
        ensure!(self.ranks.is_none() && !self.launched && !self.in_place, Usage(text.into()));
        Ok(())
    }
}
