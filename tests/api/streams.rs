//! Byte streams.

use laneway::Error;
use laneway_testing::finish;
use laneway_testing::pair::pattern;

use crate::rig::*;

#[test]
fn a_read_takes_what_has_arrived_and_an_exact_one_waits_for_all() {
    for pair in pairs(EVERY_WAY) {
        let read = pair.back().read(vec![0; 100]);
        pair.out().write(()).detach();
        pair.settle();
        assert!(!read.is_done());
        pair.out().write("abc").detach();
        assert_eq!(bytes(end!(pair, read)), b"abc");

        let exact = pair.back().read_exact(vec![0; 5]);
        pair.out().write("def").detach();
        pair.settle();
        assert!(!exact.is_done());
        pair.out().write("ghij").detach();
        assert_eq!(bytes(end!(pair, exact)), b"defgh");
        assert_eq!(bytes(end!(pair, pair.back().read(vec![0; 100]))), b"ij");
    }
}

#[test]
fn any_cut_of_writes_and_reads_gives_the_same_bytes_even_with_reads_cancelled() {
    let stream = pattern(1, 6_000_000);
    for way in EVERY_WAY {
        for (seed, cap) in (0..).zip(["256M", "256M", "256k"]) {
            let pair = Pair::new(&[way, &[("unexpected_limit", cap)]].concat());
            let mut random = fastrand::Rng::with_seed(seed);
            let length = |random: &mut fastrand::Rng| (random.usize(..1 << 21) >> random.u32(..21)) + 1;
            let (mut rest, mut writes, mut read) = (&stream[..], Vec::new(), 0);
            while read < stream.len() {
                while !rest.is_empty() && (read == stream.len() - rest.len() || random.u8(..3) == 0) {
                    let part = rest.split_off(..length(&mut random).min(rest.len())).unwrap();
                    writes.push(pair.out().write(part.to_vec()));
                }
                let buffer = vec![0; length(&mut random).min(stream.len() - rest.len() - read)];
                let request = if random.bool() { pair.back().read(buffer) } else { pair.back().read_exact(buffer) };
                if seed > 0 && random.bool() {
                    pair.workers().iter().cycle().take(random.usize(..6)).for_each(|worker| _ = worker.progress());
                    request.cancel();
                }
                let (buffer, held) = match end!(pair, request) {
                    Ok(done) => (done.buffer, done.length),
                    Err(failed) if failed.error == Error::Cancelled => (failed.buffer, failed.length),
                    Err(failed) => panic!("{failed}"),
                };
                assert_same(&buffer[..held], &stream[read..][..held]);
                read += held;
            }
            writes.into_iter().for_each(|write| drop(end!(pair, write).unwrap()));
        }
    }
}

#[test]
fn reads_posted_together_are_filled_in_order() {
    for pair in pairs(EVERY_WAY) {
        let stream = pattern(2, 3 * LARGE);
        let reads: Vec<_> = stream.chunks(250_001).map(|part| pair.back().read_exact(vec![0; part.len()])).collect();
        for part in [0..7, 7..LARGE, LARGE..LARGE + 50_000, LARGE + 50_000..3 * LARGE] {
            pair.out().write(stream[part].to_vec()).detach();
        }
        assert_same(&reads.into_iter().map(|read| bytes(end!(pair, read))).collect::<Vec<_>>().concat(), &stream);
    }
}

#[test]
fn reads_that_are_cancelled_in_any_order_leave_the_others_in_theirs() {
    for pair in pairs(EVERY_WAY) {
        let mut reads: Vec<_> = (0..300).map(|at| (at, pair.back().read_exact(vec![0; 1]))).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut reads);
        for (_, read) in reads.drain(100..) {
            read.cancel();
            assert_eq!(read.wait().unwrap_err().error, Error::Cancelled);
        }
        reads.sort_by_key(|&(at, _)| at);
        pair.out().write(pattern(1, 100)).detach();
        assert_eq!(
            reads.into_iter().flat_map(|(_, read)| bytes(end!(pair, read))).collect::<Vec<_>>(),
            pattern(1, 100)
        );
    }
}

#[test]
fn a_cancelled_write_leaves_no_gap() {
    for pair in pairs(EVERY_WAY) {
        pair.out().write("before ").detach();
        let write = pair.out().write(vec![0; LARGE]);
        pair.out().write("after").detach();
        pair.settle();
        write.cancel();
        assert_eq!(error(end!(pair, write)), Error::Cancelled);
        assert_eq!(bytes(end!(pair, pair.back().read_exact(vec![0; 12]))), b"before after");
    }
}

#[test]
fn the_end_of_a_stream_comes_after_its_last_byte() {
    for way in TRANSPORTS {
        for drops_worker in [false, true] {
            let [(sender, out), (receiver, back)] = Pair::new(way).split();
            let (out, back) = (sender.endpoint(out), receiver.endpoint(back));
            finish!([&sender, &receiver], out.write("last words")).unwrap();
            if drops_worker {
                drop(sender);
            } else {
                finish!([&sender, &receiver], out.close()).unwrap();
            }
            settle(&[&receiver]);
            assert_eq!(bytes(finish!([&receiver], back.read(vec![0; 5]))), b"last ");
            let short = finish!([&receiver], back.read_exact(vec![0; 9])).unwrap_err();
            assert_eq!((short.error, &short.buffer[..short.length]), (Error::PeerClosed, &b"words"[..]));
            assert_eq!(error(finish!([&receiver], back.read(vec![0; 1]))), Error::PeerClosed);
        }
    }
}

#[test]
fn a_stream_that_ended_before_its_reader_connected_can_still_be_read() {
    for way in TRANSPORTS {
        let (a, b) = strangers(way);
        let out = a.connect(&b.address()).unwrap();
        out.write("early").detach();
        finish!([&a, &b], out.close()).unwrap();
        settle(&[&a, &b]);
        assert_eq!(bytes(finish!([&a, &b], b.connect(&a.address()).unwrap().read(vec![0; 9]))), b"early");
    }
}

#[test]
fn closing_with_a_stream_unread_frees_its_writer() {
    for pair in pairs(BETWEEN_TWO) {
        let write = pair.out().write(vec![0; LARGE]);
        end!(pair, pair.back().read_exact(vec![0; 10])).unwrap();
        end!(pair, pair.back().close()).unwrap();
        assert_matches!(error(end!(pair, write)), Error::CancelledByPeer | Error::PeerClosed);
    }
}

#[test]
fn an_endpoint_that_only_its_stream_kept_is_freed_once_a_read_has_told_of_its_end() {
    for transport in TRANSPORTS {
        let (client, server) = strangers(transport);
        let out = client.connect(&server.address()).unwrap();
        out.write("last words").detach();
        out.send(1, ()).detach();
        let source = finish!([&client, &server], server.receive(1, ())).unwrap().source;
        let back = server.endpoint(source);
        out.abort();
        find(&[&client, &server], || back.error());
        assert_eq!(bytes(back.read(vec![0; 20]).wait()), b"last words");
        assert_matches!(error(back.read(vec![0; 20]).wait()), Error::PeerLost(_));
        assert_eq!(back.error(), Some(Error::Closed));
    }
}
