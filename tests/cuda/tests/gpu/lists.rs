//! Lists of device pieces over IPC.

use std::ops::Range;

use laneway::{List, Raw};
use laneway_cuda_rig::cuda::{Buffer, Kind, calls, use_gpu};
use laneway_cuda_rig::job::Rank;
use laneway_cuda_rig::party::{Party, WITH_IPC, by_ipc, finish, finish_all};
use laneway_testing::pair::pattern;

on_all!(2: lists_that_are_cut_unlike_go_directly, many_long_lists_go_at_once, a_list_beyond_the_limit_is_staged);
on_stand_ins!(2: a_long_list_costs_one_launch_and_few_questions);

/// Parts of buffers, each as a buffer's number and a range.
type Parts = Vec<(usize, Range<usize>)>;

fn list(buffers: &[Buffer], parts: &Parts) -> List<Raw> {
    List::new(parts.iter().map(|(at, range)| buffers[*at].part(range.clone())))
}

/// Sends the first rank's lists at once into the second's, checks every byte there, and says how many went by IPC.
fn pass(party: &Party, lengths: &[usize], lists: [Vec<Parts>; 2]) -> usize {
    let contents =
        |side: u64| (0..).zip(lengths).map(|(at, &length)| pattern(2 * at + side, length)).collect::<Vec<_>>();
    let (peer, side) = (party.peer(), party.rank.index);
    let buffers: Vec<_> = contents(side as u64).iter().map(|bytes| Buffer::holding(Kind::Plain, bytes)).collect();
    let (own, before) = (lists[side].iter().map(|parts| list(&buffers, parts)), by_ipc(peer));
    if party.is_first() {
        finish_all(own.map(|list| peer.send(1, list)));
    } else {
        finish_all(own.map(|list| peer.receive(1, list)));
        let (sources, mut expected) = (contents(0), contents(1));
        let sent: Vec<_> = lists[0].iter().flatten().map(|(at, range)| &sources[*at][range.clone()]).collect();
        let sent = sent.concat();
        let mut rest = &sent[..];
        for (at, range) in lists[1].iter().flatten() {
            expected[*at][range.clone()].copy_from_slice(rest.split_off(..range.len()).unwrap());
        }
        assert!(buffers.iter().map(Buffer::read).eq(expected));
    }
    by_ipc(peer) - before
}

/// So many pieces of 16 bytes, with gaps, in each of so many lists.
fn pass_crumbs(party: &Party, lists: usize, pieces: usize) -> usize {
    let parts = |list: usize| (list * pieces..(list + 1) * pieces).map(|at| (0, at * 24..at * 24 + 16)).collect();
    pass(party, &[lists * pieces * 24], [(); 2].map(|()| (0..lists).map(parts).collect()))
}

fn lists_that_are_cut_unlike_go_directly(rank: &Rank) {
    const TOTAL: usize = 3 << 20;
    use_gpu(0);
    let (party, mut random) = (Party::join(rank, WITH_IPC), fastrand::Rng::with_seed(1));
    for longest in [[TOTAL, 3000], [3000, 3000], [100_000, 2000], [2 << 20, 2 << 20]] {
        let cut = |longest: usize| {
            let (mut parts, mut ends, mut left) = (Parts::new(), [0; 3], TOTAL);
            while left > 0 {
                let length = if longest == TOTAL { left } else { random.usize(..longest).min(left) };
                let at = random.usize(..ends.len());
                parts.push((at, ends[at]..ends[at] + length));
                (ends[at], left) = (ends[at] + length + random.usize(..3), left - length);
            }
            vec![parts]
        };
        assert_eq!(pass(&party, &[TOTAL + 100; 3], longest.map(cut)), TOTAL, "{longest:?}");
    }
}

fn many_long_lists_go_at_once(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    for (lists, pieces) in [(300, 3), (20, 2000), (2, 1 << 15)] {
        assert_eq!(pass_crumbs(&party, lists, pieces), lists * pieces * 16);
    }
}

fn a_list_beyond_the_limit_is_staged(rank: &Rank) {
    use_gpu(0);
    assert_eq!(pass_crumbs(&Party::join(rank, WITH_IPC), 1, (1 << 15) + 1), 0);
}

fn a_long_list_costs_one_launch_and_few_questions(rank: &Rank) {
    use_gpu(0);
    let party = Party::join(rank, WITH_IPC);
    finish(party.peer().connected());
    pass_crumbs(&party, 1, 4096);
    // Beside those of the list, there is a question every 0.1 s about what has been shared.
    assert!(calls(c"cuPointerGetAttributes") < 400);
    assert_eq!(party.meet(&[calls(c"cuLaunchKernel") as u8]).concat().iter().sum::<u8>(), 1);
}
