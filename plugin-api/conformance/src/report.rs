//! What the cases found.

use std::fmt;

use laneway_plugin_api::Error;

/// How one case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The plugin kept the contract.
    Passed,
    /// Nothing was tried, for this reason.
    NotApplicable(String),
    /// Nothing failed, but a claim could not be put to the test here, for this reason.
    Untried(String),
    /// The plugin broke the contract, in this way.
    Failed(String),
}

/// A step of a case. An error ends the case with that verdict.
pub(crate) type Check<T = ()> = Result<T, Verdict>;

impl From<Error> for Verdict {
    fn from(error: Error) -> Verdict {
        Verdict::Failed(format!("a call failed with {:?}: {error}", error.code()))
    }
}

/// Fails the case with a formatted reason unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::Verdict::Failed(format!($($reason)+)));
        }
    };
}
pub(crate) use require;

/// Ends the case, for the given reason, unless it applies.
pub(crate) fn applies_if(condition: bool, otherwise: &str) -> Check {
    if condition { Ok(()) } else { Err(Verdict::NotApplicable(otherwise.into())) }
}

/// Each case's name and verdict.
#[derive(Clone, Debug)]
pub struct Report(pub Vec<(&'static str, Verdict)>);

impl Report {
    /// Whether some case passed and none failed. A claim may still be [untried](Verdict::Untried).
    pub fn conforms(&self) -> bool {
        let verdicts = || self.0.iter().map(|(_, verdict)| verdict);
        verdicts().any(|verdict| *verdict == Verdict::Passed)
            && !verdicts().any(|verdict| matches!(verdict, Verdict::Failed(_)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(name, verdict)| match verdict {
            Verdict::Passed => writeln!(out, "passed  {name}"),
            Verdict::NotApplicable(why) => writeln!(out, "n/a     {name}: {why}"),
            Verdict::Untried(why) => writeln!(out, "UNTRIED {name}: {why}"),
            Verdict::Failed(why) => writeln!(out, "FAILED  {name}: {why}"),
        })
    }
}
