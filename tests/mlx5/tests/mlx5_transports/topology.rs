//! Which adapters of a DGX carry what.

use std::ops::Range;

use laneway::{Access, Raw, Worker};
use laneway_testing::pair::{pattern, step_until};
use mlx5_stand_in::{Control, MANAGEMENT, RAILS};

use crate::pretend_gpu;
use crate::rig::{Backing, Pair, assert_same, contents, end};
use crate::setup::*;

pub const LONG: usize = 16 << 20;

/// A worker on all adapters, whose context was made on one socket. Each socket has the CPU of its number.
pub fn worker_in(socket: usize, changes: Changes) -> Worker {
    let devices = RAILS.iter().chain([&MANAGEMENT]).fold("lo".to_owned(), |all, it| format!("{all},{}", it.name()));
    // SAFETY: the sets are valid during the calls, and zeros are an empty one.
    unsafe {
        let (size, [mut all, mut one]) = (size_of::<libc::cpu_set_t>(), std::mem::zeroed::<[libc::cpu_set_t; 2]>());
        libc::CPU_SET(socket, &mut one);
        assert_eq!([libc::sched_getaffinity(0, size, &mut all), libc::sched_setaffinity(0, size, &one)], [0, 0]);
        let usual = [("transports", "rc_verbs,pretend_gpu"), ("devices", &devices)];
        let worker = pretend_gpu::worker(&[&usual, changes].concat());
        libc::sched_setaffinity(0, size, &all);
        worker
    }
}

pub fn pair_in(sockets: [usize; 2]) -> Pair {
    Pair::join(worker_in(sockets[0], &[]), Some(worker_in(sockets[1], &[])))
}

/// Runs `work` until its links are up, and then once more. Returns each device's own and served MiB in that last run.
pub fn carried(control: &Control, pair: &Pair, work: impl Fn()) -> [Vec<usize>; 2] {
    let made = || RAILS.iter().map(|&rail| control.usage(rail).queue_pairs_made).sum::<usize>();
    for _ in 0..8 {
        control.forget_usage();
        work();
        let start = std::time::Instant::now();
        step_until(&[&pair.sender, pair.receiver()], || start.elapsed().as_millis() > 20);
        if made() == 0 {
            break;
        }
    }
    control.forget_usage();
    work();
    let all = || RAILS.iter().chain([&MANAGEMENT]).map(|&device| control.usage(device));
    let mebibytes = |bytes: usize| (bytes + (1 << 19)) >> 20;
    [all().map(|it| mebibytes(it.bytes)).collect(), all().map(|it| mebibytes(it.served_bytes)).collect()]
}

/// The MiB of each device if these share a long transfer evenly.
pub fn evenly(devices: Range<usize>) -> Vec<usize> {
    (0..=RAILS.len()).map(|device| if devices.contains(&device) { (LONG >> 20) / devices.len() } else { 0 }).collect()
}

/// A long buffer on each of two GPUs, the first with a pattern.
pub fn on_gpus(seats: [usize; 2]) -> [*mut u8; 2] {
    [(seats[0], pattern(1, LONG)), (seats[1], vec![])].map(|(seat, it)| pretend_gpu::allocate_in(seat, &it, LONG))
}

pub fn raw(address: *mut u8) -> Raw {
    // SAFETY: a pretend GPU's allocations last for ever.
    unsafe { Raw::new(address, LONG) }
}

pub fn assert_arrived(address: *mut u8) {
    let mut received = vec![0; LONG];
    pretend_gpu::read(address as u64, &mut received);
    assert_same(&received, &pattern(1, LONG));
}

pub fn send(pair: &Pair, [from, into]: [*mut u8; 2]) {
    let send = pair.out().send(1, raw(from));
    end!(pair, pair.back().receive(1, raw(into))).unwrap();
    end!(pair, send).unwrap();
}

#[test]
#[ignore = "needs libmlx5"]
fn a_message_between_gpus_goes_by_the_adapter_beside_each_on_two_queue_pairs() {
    on_machine("dgx", || {
        let (control, pair) = (Control::take(), pair_in([0, 0]));
        for from in 0..8 {
            let to = (from + 3) % 8;
            let buffers = on_gpus([from, to]);
            let bytes = carried(&control, &pair, || send(&pair, buffers));
            assert_eq!(bytes, [evenly(to..to + 1), evenly(from..from + 1)], "from GPU {from} to {to}");
            assert_eq!(control.usage(RAILS[to]).loaded_queue_pairs, 2);
            assert_arrived(buffers[1]);
        }
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn so_do_puts_and_gets() {
    on_machine("dgx", || {
        let (control, pair) = (Control::take(), pair_in([0, 1]));
        for (near, far) in [(0, 0), (6, 1), (3, 7)] {
            let ([source, back], [_, target]) = (on_gpus([near, near]), on_gpus([far, far]));
            // SAFETY: the allocation lasts for ever.
            let region = unsafe { pair.receiver().context().register_raw(target, LONG, Access::ALL) }.unwrap();
            let remote = pair.sender.context().open_remote(&region.key()).unwrap();
            let put = || {
                end!(pair, pair.out().put(&remote, 0, raw(source))).unwrap();
                end!(pair, pair.out().flush()).unwrap();
            };
            let get = || _ = end!(pair, pair.out().get(&remote, 0, raw(back))).unwrap();
            let expected = [evenly(near..near + 1), evenly(far..far + 1)];
            assert_eq!(
                [carried(&control, &pair, put), carried(&control, &pair, get)],
                [(); 2].map(|()| expected.clone())
            );
            assert_arrived(back);
        }
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn host_memory_goes_by_the_four_adapters_of_its_socket() {
    on_machine("dgx", || {
        let (control, pair) = (Control::take(), pair_in([1, 0]));
        let (region, remote) = pair.region(Backing::Registered, LONG, Access::ALL);
        let put = || {
            end!(pair, pair.out().put(&remote, 0, pattern(1, LONG))).unwrap();
            end!(pair, pair.out().flush()).unwrap();
        };
        let get =
            || assert_same(&end!(pair, pair.out().get(&remote, 0, vec![0; LONG])).unwrap().buffer, &pattern(1, LONG));
        assert_eq!(carried(&control, &pair, put), [evenly(4..8), evenly(0..4)]);
        assert_same(&contents(&region), &pattern(1, LONG));
        assert_eq!(carried(&control, &pair, get), [evenly(4..8), evenly(0..4)]);

        // Under a low `ulimit -l` the cache keeps little, and the planner would rather copy a message.
        let [sender, receiver] = [1, 0].map(|socket| worker_in(socket, &[("route", "get")]));
        let pair = Pair::join(sender, Some(receiver));
        let send = || {
            pair.out().send(1, pattern(2, LONG)).detach();
            assert_same(&end!(pair, pair.back().receive(1, vec![0; LONG])).unwrap().buffer, &pattern(2, LONG));
        };
        assert_eq!(carried(&control, &pair, send), [evenly(0..4), evenly(4..8)]);
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn control_lanes_spread_over_the_near_adapters_and_spare_the_management_port() {
    on_machine("dgx", || {
        let (_control, hub) = (Control::take(), worker_in(0, &[]));
        let lane = |_| {
            let worker = hub.context().worker().unwrap();
            meet(&worker, &hub).explain(laneway::Class::HOST, laneway::Class::HOST).unwrap().control_lane
        };
        // The chance that 80 workers leave one of four out is below 1e-9.
        let lanes = std::collections::BTreeSet::from_iter((0..80).map(lane));
        assert_eq!(Vec::from_iter(lanes), [0, 1, 2, 3].map(|rail| format!("rc_verbs/mlx5_{rail}:1")));
    });
}

#[test]
#[ignore = "needs libmlx5"]
fn a_put_needs_nothing_of_a_target_that_has_not_set_the_other_rails_up() {
    on_machine("dgx", || {
        let (_control, pair) = (Control::take(), pair_in([0, 0]));
        let (region, remote) = pair.region(Backing::Registered, LONG, Access::ALL);
        pair.out().put(&remote, 0, pattern(1, LONG)).detach();
        laneway_testing::finish!([&pair.sender], pair.out().flush()).unwrap();
        assert_same(&contents(&region), &pattern(1, LONG));
    });
}
