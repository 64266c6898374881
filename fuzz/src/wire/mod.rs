//! Handshakes and frames, fed to the real core. An input is a byte that picks the settings, and then a tape of steps.

mod player;
mod recorder;
mod tape;

use std::mem::ManuallyDrop;
use std::sync::LazyLock;

use laneway_core::Address;
use laneway_core::simulation::Simulation;
use player::{Card, Deed, Host, Player, Post, Step};
use recorder::{SEED, Scene, record};

use crate::{assert_printable, records};

const CONNECT: Step = Step::Use(Deed::Connect);

/// The peer that the tapes were recorded from.
pub fn peer() -> &'static Card {
    static PEER: LazyLock<Card> = LazyLock::new(recorder::peer);
    &PEER
}

/// A tape after which the peer is connected.
fn opening() -> &'static [u8] {
    static OPENING: LazyLock<Vec<u8>> = LazyLock::new(|| record(0, &[&[(0, CONNECT)]]).0.concat());
    &OPENING
}

/// Returns how many requests succeeded.
fn with_player(variant: u8, peer: &Card, tape: &[u8], then: impl FnOnce(&mut Player)) -> usize {
    let clock = Simulation::start(SEED);
    // A panic may leave the worker in any state.
    let host = ManuallyDrop::new(Host::new(variant));
    let mut player = Player::new(&host, &clock, peer);
    play(&mut player, tape);
    then(&mut player);
    let successes = player.successes;
    player.end();
    ManuallyDrop::into_inner(host).end();
    successes
}

fn play(player: &mut Player, tape: &[u8]) {
    records(tape).take(200).for_each(|(step, bytes)| player.play(step, bytes));
}

pub fn handshake(input: &[u8]) {
    let Some((&variant, tape)) = input.split_first() else { return };
    with_player(variant, peer(), tape, |_| ());
}

pub fn frames(input: &[u8]) {
    let Some((&variant, tape)) = input.split_first() else { return };
    with_player(variant, peer(), opening(), |player| play(player, tape));
}

pub fn connect_to(address: &Address) {
    with_player(0, &Card { address: address.clone(), keys: peer().keys.clone() }, opening(), |_| ());
}

/// Puts, gets and applies an atomic with a key.
pub fn access_by(key: &[u8]) {
    with_player(key.len() as u8 & 1, peer(), &[], |player| {
        let Ok(region) = player.host.worker.context().open_remote(key).map_err(assert_printable) else { return };
        player.regions = vec![region];
        play(player, opening());
        for (post, length) in [(Post::Put, 100), (Post::Get, 9000), (Post::Notify, 5001)] {
            player.play(Step::Post(post, length, length % 2 == 1), &[]);
        }
        [Step::Use(Deed::Add), Step::Use(Deed::Flush)].into_iter().for_each(|step| player.play(step, &[]));
    });
}

/// Records a story, less its first acts, and requires that the recording plays as it went.
fn seed(variant: u8, acts: &[&[Scene]], left_out: usize) -> Vec<u8> {
    let (tapes, successes) = record(variant, acts);
    let (start, tape) = (if left_out == 0 { &[] } else { opening() }, tapes[left_out..].concat());
    assert_eq!(with_player(variant, peer(), start, |player| play(player, &tape)), successes, "{variant}: {acts:?}");
    [vec![variant], tape].concat()
}

pub fn handshake_seeds() -> Vec<Vec<u8>> {
    let [dial, accept, reject, close, explain] =
        [Deed::Dial, Deed::Accept, Deed::Reject, Deed::Close, Deed::Explain].map(Step::Use);
    let post = |post, length| Step::Post(post, length, length % 2 == 1);
    let talk = |side: usize| [(side, post(Post::Send, 6000)), (1 - side, post(Post::Receive, 6001)), (0, explain)];
    let mut seeds = Vec::new();
    for (side, other) in [(0, 1), (1, 0)] {
        let stories: [&[&[Scene]]; 5] = [
            &[&[(side, CONNECT)], &talk(side)],
            &[&[(side, CONNECT), (other, CONNECT)], &talk(other)],
            &[&[(side, CONNECT)], &[(side, close)], &[(other, CONNECT)]],
            &[&[(side, dial)], &[(other, accept)], &talk(side), &[(other, close)]],
            &[&[(side, dial)], &[(other, reject)], &[(0, Step::Sleep { milliseconds: 11_000 })]],
        ];
        seeds.extend(stories.iter().flat_map(|story| [1, 4].map(|variant| seed(variant, story, 0))));
    }
    seeds
}

pub fn frames_seeds() -> Vec<Vec<u8>> {
    use Post::*;
    let pairs = [(Send, Receive), (SendSynchronous, Claim), (SendLibrary, ReceiveLibrary), (Write, Read)];
    let pairs = pairs.into_iter().chain([(SendActive, Get), (Put, Get), (Notify, Receive)]);
    let [add, fence, flush, cancel, close] =
        [Deed::Add, Deed::Fence, Deed::Flush, Deed::Cancel(0), Deed::Close].map(Step::Use);
    let mut seeds = Vec::new();
    for (side, other) in [(0, 1), (1, 0)] {
        let start: &[Scene] = &[(0, CONNECT)];
        let mut tell = |variant, acts: &[&[Scene]]| {
            seeds.push(seed(variant, &[&[start, &[(1, CONNECT)]], acts].concat(), 1));
        };
        for (number, (give, take)) in (0..).zip(pairs.clone()) {
            for (variant, length) in (0..).zip([8, 300, 900, 4000, 5000, 9000]) {
                let (from_device, into_device) = ((number + variant) % 3 == 0, (number + variant) % 4 == 0);
                let give = (side, Step::Post(give, length + u16::from(number), from_device));
                let take = (other, Step::Post(take, length + u16::from(number), into_device));
                tell(variant, &[&[give], &[take], &[take, give], &[(side, flush)]]);
            }
        }
        let (long, room) = ((side, Step::Post(Send, 9000, false)), (other, Step::Post(Receive, 9000, false)));
        tell(0, &[&[(side, add), (side, fence), (side, add), (side, add), (side, flush)]]);
        tell(3, &[&[long], &[(side, cancel)], &[long], &[room, (other, cancel)]]);
        tell(0, &[&[long, (side, close)], &[room], &[(other, close)]]);
    }
    seeds
}
