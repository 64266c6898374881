//! Child processes that each hold many workers, and sleep until one has something to do.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, Result, ensure};
use laneway::{Address, Context, Settings, Worker};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// An active message that is answered with this tag, and one that is only counted.
pub const ECHO: u32 = 1;
const COUNTED: u32 = 2;

pub fn open(transport: &str) -> Result<Context> {
    let mut settings = Settings::default();
    settings.set("transports", transport)?.set("devices", "lo")?;
    Ok(laneway::open_with(settings)?)
}

/// A field of a process's memory use.
pub fn kibibytes(process: u32, field: &str) -> Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
    let number = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
    number.with_context(|| format!("the kernel reports no {field}"))
}

#[derive(Default)]
pub struct Peers {
    pub addresses: Vec<Address>,
    children: Vec<(Child, BufReader<ChildStdout>)>,
}

impl Peers {
    pub fn start(transport: &str, count: usize) -> Result<Peers> {
        Peers::start_in_groups(transport, count, 500)
    }

    pub fn start_in_groups(transport: &str, count: usize, group: usize) -> Result<Peers> {
        let mut peers = Peers::default();
        (0..count).step_by(group).try_for_each(|first| peers.add(transport, "serve", group.min(count - first)))?;
        Ok(peers)
    }

    /// One that never sleeps.
    pub fn spin(transport: &str) -> Result<Peers> {
        let mut peers = Peers::default();
        peers.add(transport, "spin", 1).map(|()| peers)
    }

    fn add(&mut self, transport: &str, job: &str, count: usize) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([transport, job, &count.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let mut output = BufReader::new(child.stdout.take().context("the child has no output")?);
        let addresses = (&mut output).lines().take(count).map(|line| Ok(line?.parse()?)).collect::<Result<Vec<_>>>();
        self.children.push((child, output));
        let addresses = addresses?;
        ensure!(addresses.len() == count, "a child could not make its workers");
        self.addresses.extend(addresses);
        Ok(())
    }

    /// Has every worker send `length` bytes to every other.
    pub fn exchange(&mut self, length: usize) -> Result<()> {
        let addresses: Vec<_> = self.addresses.iter().map(Address::to_string).collect();
        for (child, _) in &mut self.children {
            writeln!(child.stdin.as_mut().context("the child has no input")?, "{length} {}", addresses.join(" "))?;
        }
        for (_, output) in &mut self.children {
            ensure!(output.read_line(&mut String::new())? > 0, "a child has died");
        }
        Ok(())
    }

    /// Their memory together, with shared pages counted once.
    pub fn proportional_kibibytes(&self) -> Result<f64> {
        self.children.iter().map(|(child, _)| kibibytes(child.id(), "Pss:")).sum()
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        for (child, _) in &mut self.children {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Runs a worker until it may sleep.
fn drain(worker: &Worker) -> Result<()> {
    while worker.progress() || !worker.arm()? {}
    Ok(())
}

/// A child's whole life, which ends with its parent's.
pub fn serve(transport: &str, count: usize, spins: bool) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let (context, counted) = (open(transport)?, Arc::new(AtomicUsize::new(0)));
    let workers = (0..count).map(|_| context.worker()).collect::<Result<Vec<_>, _>>()?;
    for (worker, counted) in workers.iter().zip(std::iter::repeat(counted.clone())) {
        worker.set_handler(ECHO, |_, message| message.source().send(ECHO.into(), b"answered").detach());
        worker.set_handler(COUNTED, move |_, message| {
            let (counted, buffer) = (counted.clone(), vec![0; message.length()]);
            message.receive(buffer).then(move |_, outcome| _ = counted.fetch_add(outcome.is_ok().into(), Relaxed));
        });
    }
    if spins {
        println!("{}", workers[0].address());
        loop {
            workers[0].progress();
        }
    }
    let (set, input) = (epoll::create(CreateFlags::CLOEXEC)?, std::io::stdin());
    epoll::add(&set, &input, EventData::new_u64(u64::MAX), EventFlags::IN)?;
    for (index, worker) in (0..).zip(&workers) {
        epoll::add(&set, worker.descriptor()?, EventData::new_u64(index), EventFlags::IN)?;
        drain(worker)?;
        println!("{}", worker.address());
    }
    let (mut events, mut expected, mut has_reported) = (Vec::with_capacity(64), 0, true);
    loop {
        epoll::wait(&set, spare_capacity(&mut events), None)?;
        for event in events.drain(..) {
            match workers.get(event.data.u64() as usize) {
                Some(worker) => drain(worker)?,
                None => (expected, has_reported) = (expected + send_to_all(&workers, &input)?, false),
            }
        }
        if counted.load(Relaxed) >= expected && !std::mem::replace(&mut has_reported, true) {
            println!("received");
        }
    }
}

/// Follows one line from the parent, and returns how many messages these workers will get.
fn send_to_all(workers: &[Worker], input: &std::io::Stdin) -> Result<usize> {
    let line = input.lock().lines().next().context("the parent has gone")??;
    let (length, addresses) = line.split_once(' ').context("the parent named no peers")?;
    let payload: Arc<[u8]> = vec![1; length.parse()?].into();
    let addresses = addresses.split(' ').map(str::parse).collect::<Result<Vec<Address>, _>>()?;
    for worker in workers {
        let own = worker.address();
        for address in addresses.iter().filter(|&address| *address != own) {
            worker.connect(address)?.send_active(COUNTED, &[], payload.clone()).detach();
        }
        drain(worker)?;
    }
    Ok(workers.len() * (addresses.len() - 1))
}
