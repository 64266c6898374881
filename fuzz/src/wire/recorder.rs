//! Making seeds: two real workers talk, and all that reaches the first is written down.

use std::collections::BTreeMap;

use laneway_core::simulation::Simulation;
use laneway_plugin_api::{Head, LinkId, Operation};

use super::player::{Card, Host, Player, Step};
use super::tape::Output;
use crate::append;

/// A step, and the side that takes it. Side 0 is the one under test.
pub type Scene = (usize, Step);

/// The same in a recording and in every replay, so that the workers' secrets are too.
pub const SEED: u64 = 1;

struct Recorder<'w> {
    players: [Player<'w>; 2],
    /// For each side's links, the other side's number.
    far: [BTreeMap<LinkId, LinkId>; 2],
    tape: Vec<u8>,
}

impl Recorder<'_> {
    fn play(&mut self, side: usize, step: Step, bytes: &[u8]) {
        if side == 0 {
            append(&mut self.tape, &step, bytes);
        }
        self.players[side].play(step, bytes);
    }

    fn join(&mut self, side: usize, link: LinkId, far: LinkId) {
        self.far[side].insert(link, far);
        self.far[1 - side].insert(far, link);
    }

    /// Passes on what a side has done and ends its calls, and says whether there was anything.
    fn relay(&mut self, side: usize) -> bool {
        let (own, other) = (&self.players[side].host.deck, &self.players[1 - side].host.deck);
        let output = std::mem::take(&mut own.lock().output);
        let has_output = !output.is_empty();
        for output in output {
            match output {
                Output::Connect { port, link, is_dialled } => {
                    let far = other.lock().next_link();
                    self.join(side, link, far);
                    self.play(1 - side, Step::Accept { port: port as u8, is_dialled }, &[]);
                }
                Output::Join { link, theirs } => self.join(side, link, theirs),
                Output::Frame(link, head, data, unplaced) => {
                    let (step, bytes) = frame(self.far[side][&link] as u8, head, &data, unplaced);
                    self.play(1 - side, step, bytes);
                }
                Output::Fetch(offer) => {
                    let call = other.lock().calls.iter().position(|call| call.token == offer);
                    call.inspect(|&call| self.play(1 - side, Step::Complete { call: call as u8, error: 0 }, &[]));
                }
                Output::Close(link) => {
                    let far = self.far[side].get(&link).copied();
                    far.inspect(|&far| self.play(1 - side, Step::Down { link: far as u8 }, &[]));
                }
            }
        }
        let call = own.lock().calls.iter().position(|call| call.operation != Operation::OFFER);
        call.inspect(|&call| self.play(side, Step::Complete { call: call as u8, error: 0 }, &[])).is_some()
            || has_output
    }
}

/// The step that a fuzzer can best change.
fn frame(link: u8, Head(first, word): Head, data: &[u8], unplaced: u32) -> (Step, &[u8]) {
    if first >> 8 == data.len() as u64 && !data.is_empty() {
        return (Step::Packet { link, kind: first as u8, word }, data);
    }
    let bytes = &data[..data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let zeros = (data.len() - bytes.len()) as u16;
    (Step::Frame { link, head: [first, word].map(u64::to_le_bytes), zeros, unplaced }, bytes)
}

/// The card of side 1.
pub fn peer() -> Card {
    let _clock = Simulation::start(SEED);
    [Host::new(0), Host::new(0)][1].card()
}

/// Returns a tape for each act, and how many of side 0's requests succeeded. Each act's scenes come at once.
pub fn record(variant: u8, acts: &[&[Scene]]) -> (Vec<Vec<u8>>, usize) {
    let clock = Simulation::start(SEED);
    let hosts = [Host::new(variant), Host::new(variant)];
    let players = [0, 1].map(|side| Player::new(&hosts[side], &clock, &hosts[1 - side].card()));
    let mut recorder = Recorder { players, far: Default::default(), tape: Vec::new() };
    let tapes = acts.iter().map(|act| {
        act.iter().for_each(|&(side, step)| recorder.play(side, step, &[]));
        assert!((0..1000).any(|_| !(recorder.relay(0) | recorder.relay(1))), "the two talk for ever");
        std::mem::take(&mut recorder.tape)
    });
    let recorded = (tapes.collect(), recorder.players[0].successes);
    { recorder }.players.into_iter().for_each(Player::end);
    hosts.into_iter().for_each(Host::end);
    recorded
}
