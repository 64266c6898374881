//! Scopes, callbacks, and datatypes that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use laneway::{Error, List, Pack, Packed, Unpack, Unpacked, Worker};
use laneway_testing::pair::pattern;

use crate::rig::*;

#[test]
fn a_scope_lends_slices_to_its_own_worker_only() {
    for pair in pairs(TRANSPORTS) {
        let (source, mut sink) = (pattern(1, LARGE), vec![0; LARGE]);
        pair.sender.scope(|sending| {
            pair.receiver().scope(|receiving| {
                let (front, back) = sink.split_at_mut(1001);
                let receive = pair.back().receive(1, List::new([front, back].map(|part| receiving.lend_mut(part))));
                assert_matches!(error(end!(pair, pair.back().send(1, sending.lend(b"astray")))), Error::Invalid(_));
                end!(pair, pair.out().send(1, sending.lend(&source))).unwrap();
                end!(pair, receive).unwrap();
            });
        });
        assert_same(&sink, &source);
    }
}

#[test]
fn a_scope_takes_a_slice_back_from_a_forgotten_receive_even_in_a_panic() {
    for pair in pairs(EVERY_WAY) {
        for steps in 0..10 {
            let mut sink = vec![0; 4 * LARGE];
            let send = pair.out().send(steps as u64, vec![1; 4 * LARGE]);
            let ended = catch_unwind(AssertUnwindSafe(|| {
                pair.receiver().scope(|scope| {
                    std::mem::forget(pair.back().receive(steps as u64, scope.lend_mut(&mut sink)));
                    pair.workers().iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
                    if steps % 2 == 1 {
                        std::panic::resume_unwind(Box::new(()));
                    }
                });
            }));
            assert_eq!(ended.is_err(), steps % 2 == 1);
            sink.fill(0xdd);
            let _again = pair.back().receive(steps as u64, vec![0; 4 * LARGE]);
            assert_matches!(end!(pair, send).map(drop).map_err(Error::from), Ok(()) | Err(Error::CancelledByPeer));
            assert_same(&sink, &vec![0xdd; 4 * LARGE]);
        }
        pair.assert_works();
    }
}

#[test]
fn a_scope_takes_a_slice_back_from_a_forgotten_send() {
    for pair in pairs(EVERY_WAY) {
        for steps in 0..10 {
            let mut source = vec![1; 4 * LARGE];
            let receive = pair.back().receive(1, vec![0; 4 * LARGE]);
            pair.sender.scope(|scope| {
                std::mem::forget(pair.out().send(1, scope.lend(&source)));
                pair.workers().iter().cycle().take(steps).for_each(|worker| _ = worker.progress());
            });
            source.fill(0xdd);
            end!(pair, pair.out().flush()).unwrap();
            receive.cancel();
            let sink = end!(pair, receive).map_or_else(|failed| failed.buffer, |received| received.buffer);
            assert!(!sink.contains(&0xdd));
        }
        pair.assert_works();
    }
}

#[test]
fn a_callback_runs_once_in_a_later_progress_and_may_post() {
    fn count_down(worker: &Worker, left: u64, tell: mpsc::Sender<u64>) {
        worker.receive(left, ()).then(move |worker, received| {
            tell.send(received.unwrap().value).unwrap();
            if left > 0 {
                count_down(worker, left - 1, tell);
            }
        });
    }
    for pair in pairs(TRANSPORTS) {
        let (tell, told) = mpsc::channel();
        (0..3000).for_each(|tag| pair.out().send(tag, ()).detach());
        end!(pair, pair.out().flush()).unwrap();
        count_down(pair.receiver(), 2999, tell);
        assert!(told.try_recv().is_err());
        (0..3000).rev().for_each(|tag| assert_eq!(pair.find(|| told.try_recv().ok()), tag));
        assert_eq!(told.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}

#[test]
fn a_dropped_send_goes_on_and_then_frees_its_buffer() {
    for pair in pairs(EVERY_WAY) {
        let buffer: Arc<[u8]> = pattern(1, LARGE).into();
        drop(pair.out().send(1, buffer.clone()));
        assert_eq!(Arc::strong_count(&buffer), 2);
        assert_same(&bytes(end!(pair, pair.back().receive(1, vec![0; LARGE]))), &buffer);
        pair.until(|| Arc::strong_count(&buffer) == 1);
    }
}

/// A datatype that fails, or panics, at its last byte.
#[derive(Clone, Copy)]
struct Faulty {
    length: usize,
    panics: bool,
}

impl Faulty {
    fn reach(self, end: usize) -> Result<(), Box<dyn std::error::Error>> {
        match (end == self.length, self.panics) {
            (false, _) => Ok(()),
            (true, false) => Err("the last field is wrong".into()),
            (true, true) => std::panic::resume_unwind(Box::new(())),
        }
    }
}

impl Pack for Faulty {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<(), Box<dyn std::error::Error>> {
        self.reach(offset + into.len())
    }
}

impl Unpack for Faulty {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
        self.reach(offset + from.len())
    }
}

#[test]
fn a_datatype_that_fails_or_panics_fails_only_its_own_message() {
    for pair in pairs(EVERY_WAY) {
        for (length, panics) in [(8, false), (8, true), (100_000, false), (3 * LARGE, false), (3 * LARGE, true)] {
            let faulty = Faulty { length, panics };
            let receive = pair.back().receive(1, vec![0; length]);
            assert_matches!(error(end!(pair, pair.out().send(1, Packed::new(faulty)))), Error::Failed(_));
            end!(pair, pair.out().flush()).unwrap();
            receive.cancel();
            assert!(end!(pair, receive).is_err());

            let send = pair.out().send(2, vec![0; length]);
            assert_matches!(error(end!(pair, pair.back().receive(2, Unpacked::new(faulty)))), Error::Failed(_));
            drop(end!(pair, send));
        }
        pair.assert_works();
    }
}
