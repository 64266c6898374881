//! What two doctors say to each other, over Laneway itself: one asks, and the other sends each message back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use laneway::{Access, Class, Endpoint, Sink, Source, Worker};
use serde::{Deserialize, Serialize};

use crate::perf::pattern;
use crate::{setup, size};

const QUESTION: u64 = 1;
const DATA: u64 = 2;
const LONGEST_QUESTION: usize = 256;
const LONGEST_ANSWER: usize = 64 << 10;

/// Sizes that go in one frame, in several packets of a network, and by rendezvous.
pub const SIZES: [usize; 3] = [8, 64 << 10, LARGE];
pub const LARGE: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
enum Question {
    WhoAreYou,
    /// A message of this size follows, to pass through host memory or a GPU's: its kind and ordinal.
    Echo {
        size: usize,
        gpu: Option<(String, u32)>,
    },
    Goodbye,
}

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub version: String,
    pub address: String,
    /// The plugins that have a usable device.
    pub plugins: Vec<String>,
}

impl Identity {
    pub fn of(worker: &Worker) -> Identity {
        let in_use = worker.context().plugins().iter().filter(|it| setup::is_in_use(it));
        let plugins = in_use.map(|plugin| plugin.name.clone()).collect();
        Identity { version: env!("CARGO_PKG_VERSION").into(), address: worker.address().to_string(), plugins }
    }
}

/// Answers anyone until a goodbye, and returns how many messages it sent back. It gives up once `first` fails.
pub fn serve(worker: &Worker, first: Option<Endpoint>, limit: Duration) -> Result<usize> {
    let mut echoes = 0;
    loop {
        let (heard, start) = (worker.receive(QUESTION, vec![0; LONGEST_QUESTION]), Instant::now());
        while !heard.is_done() {
            first.and_then(Endpoint::error).map_or(Ok(()), Err).context("the other doctor left before its goodbye")?;
            // The other side may spend several steps on what it asked last.
            ensure!(start.elapsed() < 3 * limit, "the other doctor fell silent");
            worker.wait(Some(Duration::from_millis(100)));
        }
        let heard = heard.wait().map_err(laneway::Error::from)?;
        let peer = Peer { endpoint: worker.endpoint(heard.source), limit };
        match serde_json::from_slice(&heard.buffer[..heard.length]).context("the other side is no doctor")? {
            Question::WhoAreYou => peer.send(DATA, serde_json::to_vec(&Identity::of(worker))?)?,
            Question::Echo { size, .. } if size > LARGE => bail!("the other side asks for over {LARGE} bytes"),
            Question::Echo { size, gpu } => {
                match gpu {
                    None => peer.send(DATA, peer.receive(vec![0; size])?.0)?,
                    Some((kind, gpu)) => {
                        let region = worker.context().allocate_on(Class::named(&kind).on(gpu), size, Access::ALL)?;
                        peer.send(DATA, peer.receive(region.slice(0..size)?)?.0)?
                    }
                }
                echoes += 1;
            }
            Question::Goodbye => return Ok(echoes),
        }
    }
}

/// An endpoint on which every step has a time limit.
#[derive(Clone, Copy)]
pub struct Peer<'w> {
    pub endpoint: Endpoint<'w>,
    pub limit: Duration,
}

impl Peer<'_> {
    pub fn connected(self) -> Result<(), laneway::Error> {
        Ok(self.endpoint.connected().timeout(self.limit).wait().map(drop)?)
    }

    pub fn identity(self) -> Result<Identity> {
        self.ask(&Question::WhoAreYou)?;
        let (bytes, length) = self.receive(vec![0; LONGEST_ANSWER])?;
        serde_json::from_slice(&bytes[..length]).context("the other side is no doctor")
    }

    /// Sends a message of each size to and fro, and checks every byte.
    pub fn exchange(self, sizes: &[usize]) -> Result<()> {
        sizes.iter().try_for_each(|&size| {
            let sent = message(size, 1);
            let back = self.echo(size, None, sent.clone(), vec![0; size]);
            let checked = back.and_then(|back| if back == sent { Ok(()) } else { bail!("it came back changed") });
            checked.with_context(|| format!("a message of {} failed", size::display(size as u64)))
        })
    }

    /// Sends `out` through the other side's memory into `back`.
    pub fn echo<B: Sink>(self, size: usize, gpu: Option<(&str, u32)>, out: impl Source, back: B) -> Result<B> {
        self.ask(&Question::Echo { size, gpu: gpu.map(|(kind, ordinal)| (kind.into(), ordinal)) })?;
        self.send(DATA, out)?;
        Ok(self.receive(back)?.0)
    }

    /// The other side ends by itself if this does not reach it.
    pub fn goodbye(self) {
        let _ = self.ask(&Question::Goodbye);
    }

    fn ask(self, question: &Question) -> Result<()> {
        self.send(QUESTION, serde_json::to_vec(question)?)
    }

    fn send(self, tag: u64, buffer: impl Source) -> Result<()> {
        Ok(self.endpoint.send(tag, buffer).timeout(self.limit).wait().map(drop).map_err(laneway::Error::from)?)
    }

    fn receive<B: Sink>(self, buffer: B) -> Result<(B, usize)> {
        let done = self.endpoint.receive(DATA, buffer).timeout(self.limit).wait().map_err(laneway::Error::from)?;
        Ok((done.buffer, done.length))
    }
}

/// Bytes in which a misplaced piece shows.
pub fn message(size: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; size];
    pattern::fill(&mut bytes, seed);
    bytes
}
