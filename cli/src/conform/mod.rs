//! `laneway conform`. The plugin's code runs only in child processes, so that a crash or a hang is a verdict too.

mod child;
mod watch;

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, bail};
use laneway::Settings;
use laneway_config::NameList;
use laneway_conformance::CASES;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::child::names;
use self::watch::{End, ask};
use crate::output::{self, Usage, printable};
use crate::{setup, size};

/// A plugin that loses events costs a whole wait in each case, and the first failures say it all.
const MOST_FAILURES: usize = 3;

#[derive(clap::Args)]
pub struct Options {
    /// A plugin's name, or the path of its liblaneway_NAME.so
    plugin: OsString,
    /// Try this device alone, in place of all that the settings allow
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    case: Option<String>,
    /// How long to wait for any one event or call
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = size::parse_time)]
    timeout: Duration,
    /// Go on after a device's third failure
    #[arg(long)]
    keep_going: bool,
    /// Run the cases in this process, for a debugger or valgrind
    #[arg(long)]
    in_process: bool,
    /// Print a JSON object for each case, and one for the verdict
    #[arg(long)]
    json: bool,
    /// Answer one question of a parent, on standard input
    #[arg(long, hide = true)]
    question: Option<String>,
}

/// What a child is asked.
#[derive(Serialize, Deserialize)]
enum Question {
    Survey,
    Case { device: String, case: usize },
}

#[derive(Serialize, Deserialize)]
enum Answer {
    /// The plugin cannot be tested, for this reason.
    Refused(String),
    Survey(Survey),
    Case(Mark, String),
}

/// A plugin and its devices, whatever the settings `transports` and `devices` say.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub name: String,
    pub source: String,
    pub is_transport: bool,
    pub devices: Vec<Found>,
    /// The files of rdma-core that it loaded, whose names hold their versions.
    pub libraries: Vec<String>,
}

/// Why a plugin has no survey.
pub enum Unsurveyed {
    /// It cannot be loaded, or finds no device.
    Refused(String),
    /// It crashed or hung.
    Broken(String),
}

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub name: String,
    problem: Option<String>,
    is_network: bool,
    /// Whether it reaches other hosts by something other than the kernel's IP sockets.
    pub is_rdma: bool,
    claims: Vec<String>,
}

impl Found {
    /// Why it cannot be used where the setting `devices` is this list.
    pub fn obstacle(&self, devices: &NameList) -> Option<String> {
        let is_left_out = self.is_network && !devices.allows(&self.name);
        self.problem.clone().or_else(|| is_left_out.then(|| format!("the setting `devices` ({devices}) leaves it out")))
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Passed,
    NotApplicable,
    Untried,
    Failed,
    Crashed,
    Hung,
}

impl Mark {
    pub fn is_failure(self) -> bool {
        matches!(self, Mark::Failed | Mark::Crashed | Mark::Hung)
    }

    fn word(self) -> &'static str {
        ["passed", "n/a", "UNTRIED", "FAILED", "CRASHED", "HUNG"][self as usize]
    }
}

pub fn run(options: &Options) -> Result<()> {
    let settings = setup::settings()?;
    if let Some(question) = &options.question {
        return child::serve(options, &settings, &serde_json::from_str(question)?);
    }
    let wanted = |&at: &usize| options.case.as_ref().is_none_or(|text| CASES[at].0.contains(text));
    let cases: Vec<_> = (0..CASES.len()).filter(wanted).collect();
    if cases.is_empty() {
        bail!(Usage("--case: no case has that in its name; run them all to see their names".into()));
    }
    let Survey { name, source, devices, .. } = match options.survey(&settings)? {
        Ok(survey) => survey,
        Err(Unsurveyed::Refused(why)) => bail!("{why}"),
        Err(Unsurveyed::Broken(why)) => bail!("{} does not conform: {why}", options.plugin.display()),
    };
    options.say(format!("{name}   {source}"))?;
    let allowed = if options.device.is_some() { &NameList::default() } else { settings.devices() };
    let mut marks = Vec::new();
    for found @ Found { name: device, claims, .. } in &devices {
        if let Some(problem) = found.obstacle(allowed) {
            options.say(format!("device {device} is not tried: {problem}"))?;
            continue;
        }
        options.say(format!("device {device} claims {}", claims.join(", ")))?;
        let is_complete = options.try_cases(&settings, device, &cases, |case, mark, why| {
            marks.push((mark, device, case));
            options.show(device, case, mark, &why)
        })?;
        if !is_complete {
            options.say("  the other cases are left out; --keep-going runs them".into())?;
        }
    }
    conclude(options, &name, &marks)
}

fn conclude(options: &Options, name: &str, marks: &[(Mark, &String, &str)]) -> Result<()> {
    let count = |wanted: fn(Mark) -> bool| marks.iter().filter(|(mark, ..)| wanted(*mark)).count();
    let [passed, untried, failed] =
        [|mark| mark == Mark::Passed, |mark| mark == Mark::Untried, Mark::is_failure].map(count);
    if options.json {
        let conforms = failed == 0 && passed > 0;
        output::json(
            json!({ "plugin": name, "conforms": conforms, "passed": passed, "untried": untried, "failed": failed }),
        )?;
    }
    if let Some((_, device, case)) = marks.iter().find(|(mark, ..)| mark.is_failure()) {
        let again = format!("--device {device} --case {case} --in-process");
        bail!("{name} does not conform: {failed} failed, {passed} passed. To debug the first, add {again}");
    }
    match (passed, untried) {
        (0, _) => bail!("{name} was not put to any test here"),
        (_, 0) if options.case.is_some() => options.say(format!("{name} passes the chosen cases: {passed} passed")),
        (_, 0) => options.say(format!("{name} conforms: {passed} passed, {} do not apply", marks.len() - passed)),
        _ => options.say(format!("{name} conforms as far as it can be tried here: {passed} passed, {untried} untried")),
    }
}

impl Options {
    /// For another command, which asks about one plugin.
    pub fn of(plugin: &str, timeout: Duration) -> Options {
        let plugin = plugin.into();
        Options {
            plugin,
            device: None,
            case: None,
            timeout,
            keep_going: false,
            in_process: false,
            json: false,
            question: None,
        }
    }

    pub fn survey(&self, settings: &Settings) -> Result<Result<Survey, Unsurveyed>> {
        Ok(match self.ask(settings, &Question::Survey)? {
            End::Answered(Answer::Survey(survey)) => Ok(survey),
            End::Answered(Answer::Refused(why)) => Err(Unsurveyed::Refused(why)),
            end => Err(Unsurveyed::Broken(format!("as it loaded and listed its devices, {}", end.mark().1))),
        })
    }

    /// Runs these of [`CASES`] on a device, and says whether it got through them before too many had failed.
    pub fn try_cases(
        &self,
        settings: &Settings,
        device: &str,
        cases: &[usize],
        mut judged: impl FnMut(&'static str, Mark, String) -> Result<()>,
    ) -> Result<bool> {
        let mut failures = 0;
        for &case in cases {
            if failures == MOST_FAILURES && !self.keep_going {
                return Ok(false);
            }
            output::progress(CASES[case].0);
            let (mark, why) = self.ask(settings, &Question::Case { device: device.into(), case })?.mark();
            failures += usize::from(mark.is_failure());
            judged(CASES[case].0, mark, why)?;
        }
        Ok(true)
    }

    fn ask(&self, settings: &Settings, question: &Question) -> Result<End> {
        if self.in_process { Ok(End::Answered(child::answer(self, settings, question))) } else { ask(self, question) }
    }

    fn say(&self, text: String) -> Result<()> {
        if self.json { Ok(()) } else { output::line(printable(text)) }
    }

    fn show(&self, device: &str, case: &str, mark: Mark, why: &str) -> Result<()> {
        if self.json {
            let reason = (mark != Mark::Passed).then_some(why);
            return output::json(json!({ "device": device, "case": case, "verdict": mark, "reason": reason }));
        }
        self.say(format!("  {:8}{case}{}{why}", mark.word(), if why.is_empty() { "" } else { ": " }))
    }
}
