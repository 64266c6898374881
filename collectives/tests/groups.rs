//! Forming groups, and keeping them apart.

mod admission;

use std::net::TcpListener;
use std::sync::OnceLock;
use std::time::Duration;

use laneway::Selector;
use laneway_collectives::{ErrorKind, Group, Reduce};
use laneway_sandbox::{Child, Host, Line, as_root_of_a_namespace};
use laneway_testing::pair::worker;

use crate::reference::Case;
use crate::rig::*;

/// A port that is free now, from below those that the system hands out, so that no other test can take it.
fn free_port(first: u16) -> u16 {
    let start = first + (std::process::id() % 400) as u16;
    (start..start + 100).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

#[test]
fn ranks_may_start_before_rank_zero() {
    let address = format!("localhost:{}", free_port(18_000));
    let sums = threads(3, move |rank| {
        std::thread::sleep(Duration::from_millis(if rank == 0 { 100 } else { 0 }));
        let worker = worker(&[]);
        let group = Group::join(&worker, &address, rank, 3).unwrap();
        group.allreduce(Reduce::Sum, vec![group.rank()]).wait().unwrap()
    });
    assert_eq!(sums, [[3]; 3]);
}

/// Forks a process whose environment has only these variables.
fn launch(variables: &str, body: impl FnOnce(&mut Line)) -> Child {
    Child::fork(|line| {
        // SAFETY: a forked child has one thread.
        unsafe {
            libc::clearenv();
            for (name, value) in variables.split(' ').filter_map(|it| it.split_once('=')) {
                std::env::set_var(name, value);
            }
        }
        body(line);
    })
}

fn launch_three(rank_name: &str, variables: &str) {
    let start = |rank: usize| {
        launch(&format!("{rank_name}={rank} {variables}"), |_| {
            let worker = worker(&[]);
            let group = Group::from_env(&worker).unwrap();
            assert_eq!(group.allgather((vec![rank], vec![9; 3])).wait().unwrap().1, [0, 1, 2]);
        })
    };
    [0, 1, 2].map(start).into_iter().for_each(Child::join);
}

#[test]
fn each_launchers_variables_form_a_group() {
    as_root_of_a_namespace(|| {
        let _host = Host::make();
        for (rank_name, variables) in [
            ("RANK", "WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=7000"),
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=7"),
            ("PMI_RANK", "PMI_SIZE=3 MPI_LOCALNRANKS=3"),
            ("SLURM_PROCID", "SLURM_NTASKS=3 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=127.0.0.[1-3]"),
        ] {
            launch_three(rank_name, variables);
        }
    });
}

#[test]
fn a_launch_meets_though_other_programs_have_some_of_its_ports() {
    const JOB: &str = "SLURM_NTASKS=3 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=127.0.0.1";
    as_root_of_a_namespace(|| {
        let _host = Host::make();
        let mut lone = launch(&format!("SLURM_PROCID=1 {JOB}"), |line| {
            line.say(Group::from_env(&worker(&[("join_timeout", "10ms")])).unwrap_err().to_string().as_bytes());
        });
        let error = String::from_utf8(lone.line.hear()).unwrap();
        lone.join();
        let addresses = Vec::from_iter(error.split(' ').filter(|word| word.starts_with("127.0.0.1:")));

        let _silent = TcpListener::bind(addresses[0]).unwrap();
        let mut other_job = Child::fork(|line| {
            let worker = worker(&[]);
            let listener = worker.listen(addresses[1]).unwrap();
            line.say(&[]);
            Group::host(&worker, listener, 2).unwrap().barrier().wait().unwrap();
        });
        other_job.line.hear();
        launch_three("SLURM_PROCID", JOB);
        Group::join(&worker(&[]), addresses[1], 1, 2).unwrap().barrier().wait().unwrap();
        other_job.join();
    });
}

/// The errors of workers that join with these ranks, sizes and settings.
fn refusals(ranks: &[(usize, usize, Changes<'static>)]) -> Vec<(ErrorKind, Vec<usize>, String)> {
    let (ranks, address) = (ranks.to_vec(), OnceLock::new());
    threads(ranks.len(), move |at| {
        let (rank, size, changes) = ranks[at];
        let error = meet(&worker(changes), rank, size, shared(&address)).map(drop).unwrap_err();
        (error.kind(), error.ranks().into(), error.to_string())
    })
}

#[test]
fn ranks_that_never_arrive_are_named_to_all_when_the_first_runs_out_of_time() {
    for (kind, ranks, text) in refusals(&[(0, 5, &[]), (1, 5, &[]), (3, 5, &[("join_timeout", "1500ms")])]) {
        assert!(
            kind == ErrorKind::Absent && ranks == [2, 4] && text.starts_with("ranks 2, 4 of 5 did not join"),
            "{text}"
        );
    }
    let (worker, address) = (worker(&[("join_timeout", "50ms")]), format!("127.0.0.1:{}", free_port(19_000)));
    let error = in_time(move || Group::join(&worker, &address, 1, 2).map(drop).unwrap_err());
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Absent, &[0][..]));
}

#[test]
fn a_rank_that_joins_twice_or_with_another_size_or_algorithm_is_named_to_all() {
    for (members, expected, words) in [
        (&[(0, 3, &[][..]), (2, 3, &[]), (2, 3, &[])][..], ErrorKind::Invalid, "two workers joined as rank 2"),
        (&[(0, 3, &[]), (1, 3, &[]), (2, 4, &[])], ErrorKind::Mismatch, "rank 2 joined one of 4"),
        (
            &[(0, 3, &[]), (1, 3, &[]), (2, 3, &[("collective_piece", "1k")])],
            ErrorKind::Mismatch,
            "collective_piece=1024",
        ),
    ] {
        for (kind, ranks, text) in refusals(members) {
            assert!(kind == expected && ranks.contains(&2) && text.contains(words), "{text}");
        }
    }
}

#[test]
fn wrong_arguments_are_refused_at_once() {
    let worker = worker(&[]);
    for (address, rank, size, words) in [
        ("127.0.0.1:1", 0, 0, "not 0"),
        ("127.0.0.1:1", 0, usize::MAX, "1 to 65536 ranks"),
        ("127.0.0.1:1", 2, 2, "no rank 2"),
        ("127.0.0.1", 0, 2, "no port"),
        ("127.0.0.1", 1, 2, "no port"),
    ] {
        let error = Group::join(&worker, address, rank, size).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
    }
    assert_eq!(Group::join(&worker, "", 0, 1).unwrap().endpoint(1).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_caller_that_is_no_rank_is_turned_away_and_harms_nobody() {
    let address = OnceLock::<String>::new();
    threads(2, move |rank| {
        let worker = worker(&[]);
        for (data, words) in
            [(&b"hi"[..], "for the ranks"), (b"LWg\x02\xff", "for the ranks"), (b"LWg\x09", "version 9")]
        {
            if rank == 1 {
                let error = worker.dial(address.wait(), data).unwrap().connected().wait().unwrap_err();
                assert!(error.to_string().contains(words), "{error}");
            }
        }
        meet(&worker, rank, 2, shared(&address)).unwrap().barrier().wait().unwrap();
    });
}

#[test]
fn a_rank_joins_with_one_port_to_itself_and_serves_its_peers_meanwhile() {
    let (address, first, port) = (OnceLock::new(), OnceLock::new(), free_port(17_500).to_string());
    threads(2, move |rank| {
        let worker = worker(&[("transports", "tcp"), ("tcp.port_range", if rank == 1 { &port } else { "any" })]);
        if rank == 1 {
            let long = worker.receive(1, vec![0_u8; 1 << 24]);
            first.set(worker.address()).unwrap();
            let group = meet(&worker, rank, 2, shared(&address)).unwrap();
            assert_eq!(long.wait().unwrap().length, 1 << 24);
            return group.barrier().wait().unwrap();
        }
        let listener = worker.listen("127.0.0.1:0").unwrap();
        address.set(listener.address().to_string()).unwrap();
        worker.connect(first.wait()).unwrap().send(1, vec![7_u8; 1 << 24]).wait().unwrap();
        Group::host(&worker, listener, 2).unwrap().barrier().wait().unwrap();
    });
}

#[test]
fn sub_groups_are_ordered_by_key_and_run_beside_their_parent() {
    in_threads(6, &[], |group| {
        let rank = group.rank();
        let (row, column) =
            (group.split(rank as u64 / 3, -(rank as i64)).unwrap(), group.split(rank as u64 % 3, 0).unwrap());
        let (twin, single) = (group.split(0, 0).unwrap(), row.split(rank as u64, 0).unwrap());
        assert_eq!([row.rank(), column.rank(), twin.rank(), single.size()], [2 - rank % 3, rank / 3, rank, 1]);

        // The same call in each, started in an order that differs from rank to rank.
        let mut groups = [(&group, 1), (&twin, 10), (&row, 100), (&column, 1000)];
        groups.rotate_left(rank % 4);
        let sums = groups.map(|(group, value)| (group.allreduce(Reduce::Sum, vec![value]), value * group.size()));
        sums.into_iter().for_each(|(sum, expected)| assert_eq!(sum.wait().unwrap(), [expected]));
        let first = rank / 3 * 3;
        assert_eq!(row.allgather((vec![rank], vec![0; 3])).wait().unwrap().1, [first + 2, first + 1, first]);
    });
}

#[test]
fn the_callers_wildcards_see_none_of_a_groups_messages() {
    in_threads(3, &[], |group| {
        let anything = group.worker().receive(Selector::ANY, vec![0; 8]);
        Case::all(9000, 0).for_each(|case| case.launch::<u8>(&group)());
        assert!(!anything.is_done() && group.worker().probe(Selector::ANY).is_none());
        group.barrier().wait().unwrap();
        group.endpoint((group.rank() + 1) % 3).unwrap().send(5, "hello").wait().unwrap();
        assert_eq!(anything.wait().unwrap().source, group.endpoint((group.rank() + 2) % 3).unwrap().id());
    });
}

#[test]
fn endpoints_are_made_on_first_use() {
    in_threads(8, &[("collective_radix", "2")], |group| {
        // Ranks that differ in all three bits meet in no round, and these two are no neighbours in the ring.
        let is_connected = |peer: laneway::Endpoint| peer.connected().is_done();
        group.barrier().wait().unwrap();
        if group.rank() == 2 {
            assert!(is_connected(group.endpoint(6).unwrap()) && !is_connected(group.endpoint(5).unwrap()));
        }
        group.barrier().wait().unwrap();
    });
}
