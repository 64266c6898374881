//! The loops of `peers/driver.h`, with buffers that their requests own.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use laneway::{Result, Source};

use crate::ways::Way;
use crate::work::{self, LANDED, Post};

/// One side of a test.
pub struct Player<W> {
    pub way: W,
    pub operation: &'static str,
    pub leads: bool,
    pub is_latency: bool,
    pub window: usize,
    /// A buffer for each message of a window.
    pub outgoing: Vec<Vec<u8>>,
    pub incoming: Vec<Vec<u8>>,
    /// What the last fetch-and-add found.
    pub fetched: u64,
}

impl<W: Way> Player<W> {
    pub async fn barrier(&self) -> Result<()> {
        if self.operation == "put" {
            self.way.finish(self.way.start(work::flush, 0, ())).await?;
        }
        let arrived = self.way.start(work::await_barrier, 0, ());
        self.way.finish(self.way.start(work::send_barrier, 0, ())).await?;
        self.way.finish(arrived).await?;
        Ok(())
    }

    /// Returns the seconds until the other side has everything, and the leader's median round trip.
    pub async fn run(&mut self, count: u64) -> Result<(f64, f64)> {
        let (landed, mut laps) = (LANDED.load(Acquire), Vec::with_capacity(count.min(1 << 16) as usize));
        self.barrier().await?;
        let start = Instant::now();
        let (way, messages) = (&self.way, landed..landed + count);
        match (self.operation, self.is_latency, self.leads) {
            ("tag", true, _) => self.exchange(work::send, Some(work::receive), messages, &mut laps).await?,
            ("stream", true, _) => self.exchange(work::write, Some(work::read), messages, &mut laps).await?,
            ("am", true, _) => {
                self.exchange(work::send_active, None.map(|()| work::receive), messages, &mut laps).await?
            }
            ("tag", _, true) => _ = stream(way, work::send, &mut self.outgoing, count).await?,
            ("tag", _, false) => _ = stream(way, work::receive, &mut self.incoming, count).await?,
            ("stream", _, true) => _ = stream(way, work::write, &mut self.outgoing, count).await?,
            ("stream", _, false) => _ = stream(way, work::read, &mut self.incoming, count).await?,
            ("am", _, true) => _ = stream(way, work::send_active, &mut self.outgoing, count).await?,
            ("am", _, false) => self.await_landing(messages.end),
            ("put", _, true) => _ = stream(way, work::put, &mut self.outgoing, count).await?,
            ("get", _, false) => _ = stream(way, work::get, &mut self.incoming, count).await?,
            ("fadd", _, false) => {
                self.fetched = stream(way, work::fetch_add, &mut vec![(); self.window], count).await?
            }
            _ => {}
        }
        self.barrier().await?;
        let seconds = start.elapsed().as_secs_f64();
        Ok((seconds, if laps.is_empty() { seconds / count as f64 } else { laneway_measure::numbers::median(laps) }))
    }

    fn await_landing(&self, count: u64) {
        while LANDED.load(Acquire) < count {
            self.way.idle();
        }
    }

    /// Each side sends a message for each that it gets. Reading the clock takes long, so a lap has several round trips.
    async fn exchange(
        &mut self,
        output: impl Post<Vec<u8>>,
        input: Option<impl Post<Vec<u8>>>,
        messages: std::ops::Range<u64>,
        laps: &mut Vec<f64>,
    ) -> Result<()> {
        const LAP: u64 = 4;
        let (mut from, mut into) = (self.outgoing.pop().unwrap_or_default(), self.incoming.pop().unwrap_or_default());
        let (first, mut last) = (messages.start, Instant::now());
        for message in messages {
            if self.leads || message > first {
                from = self.way.finish(self.way.start(output, 0, from)).await?.buffer;
            }
            match input {
                Some(input) => into = self.way.finish(self.way.start(input, 0, into)).await?.buffer,
                None => self.await_landing(message + 1),
            }
            if self.leads && (message - first) % LAP == LAP - 1 {
                let now = Instant::now();
                laps.push((now - std::mem::replace(&mut last, now)).as_secs_f64() / LAP as f64);
            }
        }
        if !self.leads {
            from = self.way.finish(self.way.start(output, 0, from)).await?.buffer;
        }
        self.outgoing.push(from);
        self.incoming.push(into);
        Ok(())
    }
}

/// Posts `count` operations, with as many under way as there are buffers. Returns the last one's value.
async fn stream<W: Way, B>(way: &W, post: impl Post<B>, buffers: &mut Vec<B>, count: u64) -> Result<u64>
where
    B: Source + Send + 'static,
{
    let (mut pending, mut value) = (VecDeque::with_capacity(buffers.len()), 0);
    for message in 0..count {
        let buffer = match buffers.is_empty().then(|| pending.pop_front()).flatten() {
            Some(oldest) => Some(way.finish(oldest).await?.buffer),
            None => buffers.pop(),
        };
        if let Some(buffer) = buffer {
            pending.push_back(way.start(post, message, buffer));
        }
    }
    for oldest in pending {
        let completed = way.finish(oldest).await?;
        value = completed.value;
        buffers.push(completed.buffer);
    }
    Ok(value)
}
