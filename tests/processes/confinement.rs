//! The ways in which containers confine a process. Data arrives by some route in each.

use std::ffi::CStr;

use laneway::{Address, Worker};
use laneway_testing::pair::{pattern, step_until, worker};
use laneway_testing::sandbox::{Child, Line, alone, become_root_of_a_namespace, forbid};

use crate::rig::*;

/// Has a confined peer exchange messages with this process, first as the side that accepts and then as the one that
/// connects. Returns the control lanes.
fn meet(changes: Changes, confine: impl Fn(&mut dyn FnMut())) -> [String; 2] {
    [false, true].map(|confined_connects| {
        let talk = |line: &mut Line, connects: bool| {
            let worker = worker(changes);
            if connects {
                let endpoint = worker.connect(&Address::from_bytes(&line.hear()).unwrap()).unwrap();
                try_out(&worker, endpoint);
                let lane = endpoint.counters().unwrap().lanes.remove(0).lane;
                line.say(lane.as_bytes());
                lane
            } else {
                line.say(&worker.address().to_bytes());
                echo(&worker);
                String::from_utf8(serve_and_hear(&worker, line)).unwrap()
            }
        };
        let mut peer = Child::fork(|line| confine(&mut || _ = talk(line, confined_connects)));
        let lane = talk(&mut peer.line, !confined_connects);
        peer.join();
        lane
    })
}

fn mount_over(folder: &CStr, options: &CStr) {
    // SAFETY: the strings are valid, and the mount namespace is the test's own.
    let result =
        unsafe { libc::mount(c"none".as_ptr(), folder.as_ptr(), c"tmpfs".as_ptr(), 0, options.as_ptr().cast()) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

#[test]
fn a_seccomp_rule_against_any_optional_call_costs_only_speed() {
    let calls = [
        ("process_vm_readv", libc::SYS_process_vm_readv, "mm"),
        ("process_vm_writev", libc::SYS_process_vm_writev, "mm"),
        ("pidfd_open", libc::SYS_pidfd_open, "mm"),
        ("userfaultfd", libc::SYS_userfaultfd, "mm"),
        ("timerfd_create", libc::SYS_timerfd_create, "mm"),
        ("eventfd2", libc::SYS_eventfd2, "mm"),
        ("madvise", libc::SYS_madvise, "mm"),
        ("fallocate", libc::SYS_fallocate, "mm"),
        ("prlimit64", libc::SYS_prlimit64, "mm"),
        ("clone3", libc::SYS_clone3, "mm"),
        ("memfd_create", libc::SYS_memfd_create, "tcp"),
    ];
    alone(|| {
        for ((name, call, transport), errno) in calls.into_iter().zip([libc::EPERM, libc::ENOSYS].into_iter().cycle()) {
            let lanes = meet(&[], |talk| {
                forbid(call, errno);
                talk();
            });
            assert!(lanes.iter().all(|lane| lane.starts_with(transport)), "without {name}: {lanes:?}");
        }
    });
}

#[test]
fn a_process_with_no_sockets_is_told_why_it_has_no_peers_and_still_reaches_itself() {
    alone(|| {
        let outside = worker(&[]);
        let confined = Child::fork(|_| {
            forbid(libc::SYS_socket, libc::EACCES);
            let ours = worker(&[]);
            assert_says(ours.connect(&outside.address()).unwrap_err(), &["mm", "tcp", "Permission denied"]);
            let myself = ours.connect(&ours.address()).unwrap();
            send_pattern(myself, 1, 8);
            receive_pattern(&ours, 1, 8);
        });
        confined.join();
    });
}

#[test]
fn a_process_with_no_random_numbers_is_told_so_and_makes_no_guessable_secret() {
    alone(|| {
        let context = worker(&[]).context().clone();
        let confined = Child::fork(|_| {
            forbid(libc::SYS_getrandom, libc::ENOSYS);
            assert_says(context.worker().unwrap_err(), &["random number"]);
        });
        confined.join();
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_namespace_of_each_kind_leaves_shared_memory_usable() {
    const TIME: libc::c_int = 0x80;
    let kinds =
        [libc::CLONE_NEWPID, libc::CLONE_NEWIPC, libc::CLONE_NEWNS, libc::CLONE_NEWUTS, libc::CLONE_NEWCGROUP, TIME];
    alone(|| {
        let shared = tempfile::tempdir().unwrap();
        let with_directory = [("mm.directory", shared.path().to_str().unwrap())];
        let everything = kinds.iter().fold(libc::CLONE_NEWNET, |all, kind| all | kind);
        for (kind, changes) in kinds.map(|kind| (kind, &[][..])).into_iter().chain([(everything, &with_directory[..])])
        {
            let lanes = meet(changes, |talk| {
                become_root_of_a_namespace(kind);
                if kind & TIME != 0 {
                    std::fs::write("/proc/self/timens_offsets", "monotonic 1000000 0").unwrap();
                }
                Child::fork(|_| talk()).join();
            });
            assert_eq!(lanes, ["mm/memory"; 2], "in the namespaces {kind:#x}");
        }
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_process_that_cannot_see_proc_or_sys_still_has_peers() {
    alone(|| {
        meet(&[], |talk| {
            become_root_of_a_namespace(libc::CLONE_NEWNS);
            [c"/proc", c"/sys", c"/dev", c"/tmp"].into_iter().for_each(|folder| mount_over(folder, c"size=4k"));
            talk();
        });
    });
}

#[test]
#[ignore = "needs namespaces"]
fn sixteen_workers_need_no_room_in_dev_shm_and_leave_nothing_when_killed() {
    let all_to_all = |workers: &[Worker]| {
        let everyone: Vec<_> = workers.iter().collect();
        for (worker, peer) in workers.iter().flat_map(|worker| workers.iter().map(move |peer| (worker, peer))) {
            worker.connect(&peer.address()).unwrap().send(1, pattern(1, 20_000)).detach();
        }
        let receives: Vec<_> = workers.iter().cycle().take(16 * 16).map(|it| it.receive(1, vec![0; 20_000])).collect();
        step_until(&everyone, || receives.iter().all(|receive| receive.is_done()));
        assert!(receives.into_iter().all(|receive| receive.wait().unwrap().buffer == pattern(1, 20_000)));
    };
    alone(|| {
        let confined = Child::fork(|_| {
            become_root_of_a_namespace(libc::CLONE_NEWNS | libc::CLONE_NEWIPC);
            [c"/dev/shm", c"/tmp"].into_iter().for_each(|folder| mount_over(folder, c"size=1m"));
            std::fs::write("/dev/shm/filler", vec![1; 2 * MIB]).unwrap_err();
            let mut job = Child::fork(|line| {
                let workers: Vec<_> = (0..16).map(|_| worker(&[("transports", "self,mm")])).collect();
                all_to_all(&workers);
                line.say(b"exchanged");
                line.hear();
            });
            job.line.hear();
            drop(job);
            assert_eq!(["/dev/shm", "/tmp"].map(|folder| std::fs::read_dir(folder).unwrap().count()), [1, 0]);
            assert_eq!(std::fs::read_to_string("/proc/sysvipc/shm").map_or(1, |table| table.lines().count()), 1);
        });
        confined.join();
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_gets_no_shared_memory_but_is_reached_by_tcp() {
    alone(|| {
        let lanes = meet(&[], |talk| {
            // SAFETY: this only changes the child's credentials.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            talk();
        });
        assert_eq!(lanes, ["tcp/lo"; 2]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_process_with_no_threads_or_locked_memory_to_spare_still_has_peers() {
    alone(|| {
        // SAFETY: this only changes the credentials of the test's own process, for which the limits then hold.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        meet(&[], |talk| with_limit(libc::RLIMIT_NPROC, 0, || with_limit(libc::RLIMIT_MEMLOCK, 0, talk)));
    });
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_drops_its_rights_after_connecting_keeps_its_endpoint() {
    alone(|| {
        let ours = worker(&[]);
        let (peer, endpoint) = connected_peer(&ours, &[], |worker, _, _| {
            echo(worker);
            // SAFETY: this only changes the child's credentials.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
            echo(worker);
        });
        (0..2).for_each(|_| try_out(&ours, endpoint));
        peer.join();
    });
}
