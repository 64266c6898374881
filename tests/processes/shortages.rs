//! Resources that run out. Each shortage is an error that names it or a slower route, and passes when it does.

use std::fs::File;
use std::time::Duration;

use laneway::{Access, Endpoint, Result, Worker};
use laneway_testing::finish;
use laneway_testing::pair::{DEADLINE, pattern, settings, step_until, worker};
use laneway_testing::sandbox::alone;

use crate::rig::*;

/// Connects, and has a short message answered by a peer in [`answer_all`].
fn ask(ours: &Worker, peer: &laneway::Address) -> Result<()> {
    let endpoint = ours.connect(peer)?;
    endpoint.send(1, "question").timeout(DEADLINE).wait()?;
    endpoint.receive(1, vec![0; 8]).timeout(DEADLINE).wait()?;
    Ok(())
}

fn answer_all(worker: &Worker, line: &mut laneway_testing::sandbox::Line) {
    serve_until(worker, || {
        worker.claim(1).inspect(|question| question.source().send(1, "answered").detach());
        line.has_news()
    });
}

#[test]
fn running_out_of_descriptors_at_any_step_is_a_clear_error() {
    alone(|| {
        let (mut peer, address) = spawn(&[], answer_all);
        let (before, mut successes) = (open_descriptors(), 0);
        for spare in 0..24 {
            let outcome = with_limit(libc::RLIMIT_NOFILE, (before + spare) as u64, || {
                ask(&laneway::open_with(settings(&[]))?.worker()?, &address)
            });
            match outcome {
                Ok(()) => successes += 1,
                Err(error) => assert_says(error, &["Too many open files"]),
            }
            assert_eq!(open_descriptors(), before, "with {spare} to spare");
        }
        assert!((8..24).contains(&successes), "{successes} succeeded");
        peer.line.say(b"exit");
        peer.join();
    });
}

#[test]
fn a_server_that_is_out_of_descriptors_refuses_clients_says_so_once_and_recovers() {
    alone(|| {
        for transport in [MM, TCP] {
            let (mut server, address) = spawn(transport, |worker, line| {
                let listener = worker.listen("127.0.0.1:0").unwrap();
                worker.wait(Some(Duration::ZERO));
                take_warnings();
                with_limit(libc::RLIMIT_NOFILE, 256, || {
                    let _hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
                    line.say(listener.address().to_string().as_bytes());
                    serve_and_hear(worker, line);
                });
                // A listener is tcp's, whichever transport carries the data.
                let warnings = take_warnings();
                assert_eq!(warnings.len(), if transport == MM { 2 } else { 1 }, "{warnings:?}");
                warnings.iter().for_each(|warning| assert_says(warning, &["refused", "ulimit -n"]));
                line.say(b"there is room");
                answer_all(worker, line);
            });
            let listener = String::from_utf8(server.line.hear()).unwrap();
            for _ in 0..3 {
                let ours = worker(transport);
                let dialled = end(ours.dial(&listener, &[]).unwrap().connected()).unwrap_err().error;
                for error in [ask(&ours, &address).unwrap_err(), dialled] {
                    assert_says(error, &["refuse", "out of descriptors", "ulimit -n"]);
                }
            }
            server.line.say(b"make room");
            server.line.hear();
            ask(&worker(transport), &address).unwrap();
            server.line.say(b"exit");
            server.join();
        }
    });
}

#[test]
fn allocated_regions_leave_the_program_its_descriptors() {
    alone(|| {
        with_limit(libc::RLIMIT_NOFILE, 256, || {
            let ours = worker(&[]);
            let (context, before) = (ours.context(), open_descriptors());
            let regions: Vec<_> = (0..2000).map(|_| context.allocate(4096, Access::ALL).unwrap()).collect();
            let remotes: Vec<_> = regions.iter().map(|region| context.open_remote(&region.key()).unwrap()).collect();
            assert!(remotes.iter().all(|remote| remote.mapped().is_some()));
            assert!(open_descriptors() <= before + 16);
            drop(regions);
            assert_eq!(open_descriptors(), before);
        });
    });
}

#[test]
fn a_limit_on_the_size_of_files_raises_no_signal() {
    alone(|| {
        let (mut peer, address) = spawn(&[], answer_all);
        for limit in [0, 8192, MIB as u64] {
            with_limit(libc::RLIMIT_FSIZE, limit, || {
                let ours = worker(&[]);
                ask(&ours, &address).unwrap();
                ours.context().allocate(4 * MIB, Access::ALL).unwrap().write(4 * MIB - 1, &[1]).unwrap();
            });
        }
        peer.line.say(b"exit");
        peer.join();
    });
}

#[test]
fn a_region_beyond_the_address_space_limit_is_an_error() {
    alone(|| {
        let ours = worker(&[]);
        let refused = with_limit(libc::RLIMIT_AS, 8 << 30, || ours.context().allocate(16 << 30, Access::ALL));
        assert_says(refused.unwrap_err(), &["cannot allocate 17179869184 bytes"]);
    });
}

#[test]
fn a_worker_that_finds_no_free_port_says_so_once_and_uses_what_is_left() {
    alone(|| {
        take_warnings();
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = taken.local_addr().unwrap().port().to_string();
        let context = laneway::open_with(settings(&[("tcp.port_range", &port)])).unwrap();
        let [one, other] = [(); 2].map(|()| context.worker().unwrap());
        let [warning] = &take_warnings()[..] else { panic!("there is not one warning") };
        assert_says(warning, &[&port, "tcp.port_range"]);
        finish!([&one, &other], one.connect(&other.address()).unwrap().send(1, "by mm")).unwrap();
        assert_says(one.connect(&worker(TCP).address()).unwrap_err(), &["tcp.port_range"]);
    });
}

#[test]
#[ignore = "needs 17,000 descriptors"]
fn four_thousand_endpoints_fill_no_table() {
    const COUNT: usize = 4096;
    alone(|| {
        with_limit(libc::RLIMIT_NOFILE, 17_000, || {
            for way in [MM, TCP] {
                let (client, server) = (worker(way), worker(way));
                let listener = server.listen("127.0.0.1:0").unwrap();
                let mut pairs: Vec<(Endpoint, Endpoint)> = Vec::new();
                while pairs.len() < COUNT {
                    let out = client.dial(&listener.address().to_string(), &[]).unwrap();
                    finish!([&client, &server], listener.ready()).unwrap();
                    pairs.push((out, listener.try_next().unwrap().accept(&[]).unwrap()));
                    finish!([&client, &server], out.connected()).unwrap();
                }
                let receives: Vec<_> = pairs.iter().map(|(_, back)| back.receive(1, vec![0; 100])).collect();
                (0..).zip(&pairs).for_each(|(seed, (out, _))| out.send(1, pattern(seed, 100)).detach());
                step_until(&[&client, &server], || receives.iter().all(|receive| receive.is_done()));
                assert!(
                    (0..).zip(receives).all(|(seed, receive)| receive.wait().unwrap().buffer == pattern(seed, 100))
                );
            }
        });
    });
}
