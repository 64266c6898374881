//! The second process on this host. Only between processes do the kernel's and the GPU driver's permissions show.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use laneway::{Settings, Worker};

use super::echo::{self, Peer};
use crate::{output, setup, system};

/// Whatever forces a route would hide what a trial is after.
const UNFORCED: [(&str, &str); 3] =
    [("route", "auto"), ("rendezvous_threshold", "auto"), ("local_rendezvous_threshold", "same")];

pub fn serve(settings: &Settings, limit: Duration) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let worker = setup::open(settings)?.worker()?;
    output::line(worker.address())?;
    echo::serve(&worker, None, limit).map(drop)
}

/// Runs `trial` against a second process. Both have the operator's settings with these changes.
pub fn with<T>(
    settings: &Settings,
    changes: &[(&str, &str)],
    limit: Duration,
    trial: impl FnOnce(&Worker, Peer) -> Result<T>,
) -> Result<T> {
    let mut settings = settings.clone();
    let mut command = Command::new(system::own_file()?);
    command.args(["doctor", "--echo", &format!("--timeout={}ns", limit.as_nanos())]).env("LANEWAY_LOG", "off");
    for (name, value) in UNFORCED.iter().chain(changes) {
        settings.set(name, value)?;
        command.env(format!("LANEWAY_{}", name.to_ascii_uppercase()), value);
    }
    let worker = setup::open(&settings)?.worker()?;
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start a second process")?;
    let outcome = first_line(&mut child, limit).and_then(|address| {
        let peer = Peer { endpoint: worker.connect(&address.trim().parse()?)?, limit };
        peer.connected()?;
        trial(&worker, peer)
    });
    // This comes before the worker closes, which would wait for a copy that a stuck process has begun.
    let _ = child.kill().and_then(|()| child.wait());
    outcome.map_err(|error| match last_words(&mut child) {
        Some(words) => anyhow!("{error:#}\nThe second process said: {words}"),
        None => error,
    })
}

fn first_line(child: &mut Child, limit: Duration) -> Result<String> {
    let (tell, told) = mpsc::channel();
    let stdout = child.stdout.take();
    std::thread::Builder::new().spawn(move || tell.send(stdout.and_then(|it| BufReader::new(it).lines().next())))?;
    Ok(told.recv_timeout(limit).ok().flatten().context("the second process did not start")??)
}

fn last_words(child: &mut Child) -> Option<String> {
    let mut words = String::new();
    child.stderr.take()?.take(4096).read_to_string(&mut words).ok()?;
    Some(words.trim().trim_start_matches("error: ").to_owned()).filter(|words| !words.is_empty())
}
