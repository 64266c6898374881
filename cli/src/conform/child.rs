//! Loading the plugin and answering one question about it.

use std::cell::Cell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use laneway::Settings;
use laneway_conformance::{CASES, Subject, Verdict};
use laneway_plugin_api::host::Plugin;
use laneway_plugin_api::{Capability, DeviceFlags};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{Answer, Found, Mark, Options, Question, Survey};

/// Answers the parent.
pub fn serve(options: &Options, settings: &Settings, question: &Question) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    tell(b" ")?;
    tell(&serde_json::to_vec(&answer(options, settings, question))?)
}

fn tell(mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::io::write(std::io::stdin(), bytes))?..];
    }
    Ok(())
}

fn pulse() {
    thread_local!(static LAST: Cell<Instant> = Cell::new(Instant::now()));
    if LAST.get().elapsed() > Duration::from_millis(100) {
        LAST.set(Instant::now());
        // If the parent has gone, the kernel is about to end this process.
        let _ = tell(b" ");
    }
}

pub fn answer(options: &Options, settings: &Settings, question: &Question) -> Answer {
    let answer = find(&options.plugin, settings).and_then(|(plugin, file)| {
        let subject = |device| Subject::new(plugin.clone(), device).with_settings(settings.clone());
        match question {
            Question::Survey => Ok(Answer::Survey(Survey {
                name: plugin.name().into(),
                source: file.map_or("built in".into(), |file| file.display().to_string()),
                is_transport: plugin.is_transport(),
                devices: survey(&plugin, &subject(""), options.device.as_deref())
                    .with_context(|| format!("{} cannot be tried here", plugin.name()))?,
                libraries: libraries(),
            })),
            Question::Case { device, case } => {
                let subject = subject(device).with_patience(options.timeout);
                let subject = if options.in_process { subject } else { subject.with_pulse(pulse) };
                let subject = engines(&plugin, &subject, settings).into_iter().fold(subject, Subject::with_engine);
                Ok(match CASES.get(*case).context("there is no such case")?.1(&subject) {
                    Verdict::Passed => Answer::Case(Mark::Passed, String::new()),
                    Verdict::NotApplicable(why) => Answer::Case(Mark::NotApplicable, why),
                    Verdict::Untried(why) => Answer::Case(Mark::Untried, why),
                    Verdict::Failed(why) => Answer::Case(Mark::Failed, why),
                })
            }
        }
    });
    answer.unwrap_or_else(|error| Answer::Refused(format!("{error:#}")))
}

fn survey(plugin: &Plugin, subject: &Subject, chosen: Option<&str>) -> Result<Vec<Found>> {
    let devices = subject.devices()?;
    let mut found = Vec::new();
    for device in devices.iter().filter(|device| chosen.is_none_or(|name| name == device.name)) {
        let (name, problem) = (device.name.clone(), device.domain.as_ref().err().cloned());
        let is_network = device.flags.has(DeviceFlags::NETWORK);
        let uses_ip = plugin.listens() || Path::new("/sys/class/net").join(&name).exists();
        let is_rdma = is_network && !uses_ip && !device.flags.has(DeviceFlags::SAME_HOST);
        let mut claims: Vec<_> = device.capabilities.iter().map(claim).collect();
        claims.dedup();
        found.push(Found { name, problem, is_network, is_rdma, claims });
    }
    let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
    match chosen {
        _ if names.is_empty() => bail!("it finds no device"),
        Some(name) if found.is_empty() => bail!("it has no device {name:?}, only {}", names.join(", ")),
        _ => Ok(found),
    }
}

fn libraries() -> Vec<String> {
    let maps = crate::system::fact("/proc/self/maps").unwrap_or_default();
    let files = maps.lines().filter_map(|line| line.rsplit('/').next()).filter(|name| name.starts_with("libibverbs."));
    files.take(1).map(String::from).collect()
}

fn claim(&Capability { operation, source, destination, .. }: &Capability) -> String {
    let classes =
        if source.is_host() && destination.is_host() { String::new() } else { format!(" {source} to {destination}") };
    format!("{operation:?}{classes}")
}

/// The other memory engines, unless the subject claims nothing on their memory: it is then tested alone.
fn engines(plugin: &Plugin, subject: &Subject, settings: &Settings) -> Vec<Plugin> {
    let is_ordinary = |claim: &Capability| [claim.source, claim.destination] == [laneway::Class::HOST; 2];
    if subject.devices().into_iter().flatten().all(|device| device.capabilities.iter().all(is_ordinary)) {
        return Vec::new();
    }
    let others = names(settings).into_iter().filter(|name| name != plugin.name());
    let others = others.filter_map(|name| find(name.as_ref(), settings).ok());
    others.map(|(other, _)| other).filter(|other| !other.is_transport()).collect()
}

fn bundled() -> impl Iterator<Item = Plugin> {
    // SAFETY: these plugins are built with this very ABI.
    laneway::BUNDLED.into_iter().filter_map(|entry| unsafe { Plugin::link(entry) }.ok())
}

/// The names of the plugins on the path, and of those that are linked in.
pub fn names(settings: &Settings) -> Vec<String> {
    let files = settings.plugin_path().iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let mut names: Vec<_> =
        files.filter_map(|file| Some(Plugin::name_in(file.file_name().to_str()?)?.into())).collect();
    names.extend(bundled().map(|plugin| String::from(plugin.name())));
    names.sort();
    names.dedup();
    names
}

/// Loads a plugin by its file, or else the first of its name. Unlike a program, this never passes over a broken one.
fn find(plugin: &OsStr, settings: &Settings) -> Result<(Plugin, Option<PathBuf>)> {
    let Some(name) = plugin.to_str().filter(|name| !name.contains(['/', '.'])) else { return load(plugin.as_ref()) };
    let mut files = settings.plugin_path().iter().map(|folder| folder.join(Plugin::file_name(name)));
    if let Some(file) = files.find(|file| file.exists()) {
        return load(&file);
    }
    let unknown =
        || anyhow!("no plugin is named {name:?}; give a file's path, or one of {}", names(settings).join(", "));
    Ok((bundled().find(|plugin| plugin.name() == name).ok_or_else(unknown)?, None))
}

fn load(file: &Path) -> Result<(Plugin, Option<PathBuf>)> {
    let load = || {
        // The dynamic loader would search the system's folders for a bare name.
        let file = std::path::absolute(file)?;
        if !file.metadata()?.is_file() {
            bail!("it is not a regular file");
        }
        let name = file.file_name().and_then(OsStr::to_str).and_then(Plugin::name_in);
        let name = name.context("a plugin's file is named liblaneway_NAME.so")?;
        // SAFETY: the user asks for this library to be run, in a process that may die of it.
        Ok((unsafe { Plugin::load(&file, name) }?, Some(file)))
    };
    load().with_context(|| format!("{} is refused", file.display()))
}
