//! The soak's operations, each of which checks its own outcome.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::pin::Pin;
use std::time::Duration;

use laneway::{AtomicOp, Buffer, Completed, Endpoint, EndpointId, Error, List, Message, RemoteRegion, Request};
use laneway_testing::pair::pattern;

use crate::PATIENCE;

/// An active message with a payload to check. Its header has its number, and the tag to answer with.
pub const QUESTION: u32 = 1;
/// A member's part of another's region: a counter, and then room for puts.
pub const WINDOW: usize = 256 << 10;
/// The stream repeats this many bytes.
const PERIOD: usize = 100_003;

/// Awaits a request. `None` means that the peer has gone, or seems to have.
async fn end<B: Buffer>(request: Request<'_, B>) -> Option<Completed<B>> {
    let outcome = request.timeout(PATIENCE).await.map_err(Error::from);
    assert!(!matches!(outcome, Err(Error::TimedOut | Error::Abandoned)), "a request is stuck");
    outcome.ok()
}

/// Each power of two is as likely as the next.
fn length_below(random: &mut fastrand::Rng, limit: usize) -> usize {
    let most = limit >> random.u32(..limit.ilog2());
    random.usize(..most)
}

fn stream(from: usize, length: usize) -> Vec<u8> {
    pattern(7, PERIOD).repeat(2)[from % PERIOD..][..length].into()
}

/// What one member does to one peer.
pub struct Traffic<'w> {
    pub peer: Endpoint<'w>,
    pub region: RemoteRegion,
    pub window: usize,
    pub checked: &'w Cell<u64>,
}

impl Traffic<'_> {
    /// Goes on until the peer is lost.
    pub async fn run(self, seed: u64) {
        self.until_lost(&mut fastrand::Rng::with_seed(seed)).await;
    }

    async fn until_lost(&self, random: &mut fastrand::Rng) -> Option<()> {
        let (peer, counter) = (self.peer, (self.window * WINDOW) as u64);
        let (mut asked, mut written, mut count) = (0, 0, 0);
        // The first question also makes the peer read the stream.
        self.ask(random, &mut asked, 1).await?;
        end(peer.fetch_atomic(&self.region, counter, AtomicOp::Swap(0_u64))).await?;
        loop {
            match random.u8(..6) {
                0 => self.ask(random, &mut asked, 1).await?,
                1 => self.ask(random, &mut asked, 16).await?,
                2 => written += end(peer.write(stream(written, length_below(random, PERIOD)))).await?.length,
                3 => {
                    let (seed, length) = (random.u64(..), length_below(random, WINDOW - 8));
                    peer.put(&self.region, counter + 8, pattern(seed, length)).detach();
                    if random.bool() {
                        peer.fence().ok()?
                    } else {
                        _ = end(peer.flush()).await?
                    }
                    let got = end(peer.get(&self.region, counter + 8, vec![0; length])).await?;
                    assert!(got.buffer == pattern(seed, length), "a get of {length} bytes differs from the put");
                }
                4 => {
                    assert_eq!(end(peer.fetch_atomic(&self.region, counter, AtomicOp::Add(1_u64))).await?.value, count);
                    count += 1;
                }
                _ => {
                    // Nothing receives this tag, and no route is eager at this length, so only the deadline can end it.
                    let unwanted = peer.send(0, vec![0; 2 << 20]).timeout(Duration::from_micros(random.u64(..500)));
                    Some(unwanted.await.unwrap_err().error).filter(|error| *error == Error::TimedOut)?;
                }
            }
            self.checked.update(|checked| checked + 1);
        }
    }

    /// Sends a burst of questions, and checks the answers.
    async fn ask(&self, random: &mut fastrand::Rng, asked: &mut u64, burst: usize) -> Option<()> {
        let mut exchanges = Vec::new();
        for _ in 0..burst {
            let (tag, length) = (random.u64(1..), length_below(random, (2 << 20) / burst));
            let answer = self.peer.receive(tag, List::new([vec![0; length / 3], vec![0; length - length / 3]]));
            let header = [*asked, tag].map(u64::to_le_bytes).concat();
            exchanges.push((self.peer.send_active(QUESTION, &header, pattern(tag, length)), answer, tag, length));
            *asked += 1;
        }
        for (question, answer, tag, length) in exchanges {
            end(question).await?;
            let answer = end(answer).await?;
            assert!(
                answer.buffer.into_inner().concat() == pattern(!tag, length),
                "an answer of {length} bytes is wrong"
            );
        }
        Some(())
    }
}

/// The number of each peer's next question.
#[derive(Default)]
pub struct Order(RefCell<HashMap<EndpointId, u64>>);

impl Order {
    /// The answer to a question, and after a peer's first, the reading of its stream.
    pub fn tasks_for<'w>(
        &'w self,
        question: Message<'w>,
        checked: &'w Cell<u64>,
    ) -> Vec<Pin<Box<dyn Future<Output = ()> + 'w>>> {
        let [number, tag] = [0, 1].map(|word| u64::from_le_bytes(question.header().as_chunks().0[word]));
        let (peer, length) = (question.source(), question.length());
        let expected = self.0.borrow_mut().insert(peer.id(), number + 1);
        // A peer that is gone has been forgotten.
        assert!(expected.unwrap_or(0) == number || peer.error().is_some(), "question {number} came for {expected:?}");
        let answer = async move {
            let received = end(question.receive(vec![0; length])).await?;
            assert!(received.buffer == pattern(tag, length), "a question of {length} bytes is wrong");
            checked.update(|checked| checked + 1);
            let answer = pattern(!tag, length);
            end(if tag % 4 == 0 { peer.send_synchronous(tag, answer) } else { peer.send(tag, answer) }).await
        };
        let read = async move {
            let mut read = 0;
            // A peer need not write for a long time, so a read has no deadline.
            while let Ok(part) = peer.read(vec![0; PERIOD / 3]).await {
                assert!(
                    part.buffer[..part.length] == stream(read, part.length),
                    "the stream is wrong after {read} bytes"
                );
                read += part.length;
            }
            self.0.borrow_mut().remove(&peer.id());
            peer.abort();
        };
        let mut tasks: Vec<Pin<Box<dyn Future<Output = ()>>>> = vec![Box::pin(async { drop(answer.await) })];
        if expected.is_none() {
            tasks.push(Box::pin(read));
        }
        tasks
    }
}
