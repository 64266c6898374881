//! Eight processes that use every operation on each other, while six of them are killed, stopped and restarted.
//!
//! It fails on a wrong byte, a request that is stuck, a live peer taken for dead, or growth in the two that live on.

mod member;
mod traffic;

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const MEMBERS: usize = 8;
/// The first members are never ended, so that a leak adds up in them.
const VETERANS: usize = 2;
/// Whatever takes longer is stuck.
const PATIENCE: Duration = Duration::from_secs(60);

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number = |at: usize| arguments.get(at).map(|text| text.parse::<u64>());
    match (arguments.first().map(String::as_str), number(0), number(1).unwrap_or(Ok(1))) {
        (Some("member"), _, Ok(seed)) => member::run(Path::new(&arguments[2]), &arguments[3], seed),
        (_, Some(Ok(seconds @ 8..)), Ok(seed)) => supervise(Duration::from_secs(seconds), seed),
        _ => {
            eprintln!("usage: soak SECONDS [SEED], for at least 8 seconds");
            std::process::exit(2);
        }
    }
}

struct Member {
    process: Child,
    life: u64,
}

impl Member {
    fn start(folder: &Path, place: usize, life: u64, seed: u64) -> Member {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["member", &seed.to_string()]).arg(folder).arg(format!("{place} {life}"));
        Member { process: command.spawn().unwrap(), life }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Its resident KiB, apart from what it shares, and its descriptors.
    fn holdings(&self) -> [u64; 2] {
        let folder = format!("/proc/{}", self.process.id());
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB")?.parse().ok());
        let resident: Option<u64> = field("RssAnon:");
        [resident.unwrap_or(0), std::fs::read_dir(format!("{folder}/fd")).map_or(0, Iterator::count) as u64]
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn supervise(duration: Duration, seed: u64) {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
    let folder = folder.path();
    let mut members: Vec<_> = (0..MEMBERS).map(|place| Member::start(folder, place, 0, random.u64(..))).collect();
    let (start, mut samples, mut restarts) = (Instant::now(), Vec::new(), 0);
    while start.elapsed() < duration {
        std::thread::sleep(Duration::from_millis(random.u64(..500)));
        let victim = &members[random.usize(VETERANS..MEMBERS)];
        match random.u8(..4) {
            0 | 1 => victim.signal(Signal::KILL),
            2 => {
                victim.signal(Signal::STOP);
                std::thread::sleep(Duration::from_millis(random.u64(..300)));
                victim.signal(if random.bool() { Signal::CONT } else { Signal::KILL });
            }
            _ => {}
        }
        for (place, member) in members.iter_mut().enumerate() {
            if let Some(status) = member.process.try_wait().unwrap() {
                let was_meant = status.success() || status.signal() == Some(Signal::KILL.as_raw());
                assert!(was_meant && place >= VETERANS, "member {place} ended with {status}");
                (*member, restarts) = (Member::start(folder, place, member.life + 1, random.u64(..)), restarts + 1);
            }
            let written = std::fs::metadata(folder.join(place.to_string())).and_then(|card| card.modified());
            let silence = written.map_or(start.elapsed(), |time| time.elapsed().unwrap_or_default());
            assert!(silence < PATIENCE, "member {place} hangs");
        }
        samples.push([0, 1].map(|veteran| members[veteran].holdings()));
    }
    println!("{} s, {restarts} restarts", start.elapsed().as_secs());
    (0..VETERANS).for_each(|place| judge(folder, place, &samples));
}

/// Compares a veteran's last quarter of the run with its second.
fn judge(folder: &Path, place: usize, samples: &[[[u64; 2]; VETERANS]]) {
    let median = |quarter: usize, what: usize| {
        let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
        let mut values: Vec<_> = part.iter().map(|sample| sample[place][what]).collect();
        values.sort_unstable();
        values[values.len() / 2]
    };
    let ([early, late], [few, many]) = ([median(1, 0), median(3, 0)], [median(1, 1), median(3, 1)]);
    let checked = member::Card::read(folder, place).unwrap().checked;
    println!(
        "member {place}: {checked} operations checked; from {early} to {late} KiB, from {few} to {many} descriptors"
    );
    assert!(checked > 100, "member {place} has hardly worked");
    // In a short run, the worker's 8 MiB of spare buffers and the allocator's own are still filling.
    assert!(late <= early + (16 << 10) && many <= few + 8, "member {place} grows");
}
