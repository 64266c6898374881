//! A region that several processes use.

use laneway::{Access, AtomicOp, Endpoint, RemoteRegion};
use laneway_testing::pair::{pattern, worker};
use laneway_testing::sandbox::alone;

use crate::rig::*;

fn use_every_operation(endpoint: Endpoint, region: &RemoteRegion) {
    assert!(region.mapped().is_some());
    end(endpoint.put(region, 16, pattern(1, MIB))).unwrap();
    endpoint.fence().unwrap();
    end(endpoint.put_list(region, &[8..12, 12..16], pattern(2, 8))).unwrap();
    end(endpoint.atomic(region, 0, AtomicOp::Add(2_u64))).unwrap();
    end(endpoint.flush()).unwrap();
    assert_eq!(end(endpoint.fetch_atomic(region, 0, AtomicOp::Swap(7_u64))).unwrap().value, 42);
    assert!(end(endpoint.get(region, 16, vec![0; MIB])).unwrap().buffer == pattern(1, MIB));
}

#[test]
fn a_mapped_region_needs_no_polling_from_its_owner() {
    alone(|| {
        for has_connected in [false, true] {
            let (mut owner, address) = spawn(&[], |worker, line| {
                let region = worker.context().allocate(16 + MIB, Access::ALL).unwrap();
                region.write(0, &40_u64.to_ne_bytes()).unwrap();
                if has_connected {
                    serve_and_hear(worker, line);
                }
                line.say(&region.key());
                line.hear();
                assert!(contents(&region) == [&7_u64.to_ne_bytes(), &pattern(2, 8)[..], &pattern(1, MIB)].concat());
            });
            let ours = worker(&[]);
            let endpoint = ours.connect(&address).unwrap();
            if has_connected {
                end(endpoint.connected()).unwrap();
                owner.line.say(b"connected");
            }
            use_every_operation(endpoint, &ours.context().open_remote(&owner.line.hear()).unwrap());
            end(ours.flush()).unwrap();
            owner.line.say(b"look");
            owner.join();
        }
    });
}

#[test]
fn atomics_on_one_word_stay_atomic_across_transports() {
    const REMOTE_ADDS: usize = 5000;
    alone(|| {
        let owner = worker(&[]);
        let region = owner.context().allocate(8, Access::ALL).unwrap();
        let (address, key) = (owner.address(), region.key());
        // Peers that map the word keep adding for as long as the others do, and each reports the old values it saw.
        let adder = |transport| {
            spawn(transport, |worker, line| {
                let (endpoint, word) = (worker.connect(&address).unwrap(), worker.context().open_remote(&key).unwrap());
                assert_eq!(word.mapped().is_some(), transport == MM);
                let mut seen = Vec::new();
                while if transport == MM { seen.is_empty() || !line.has_news() } else { seen.len() < 8 * REMOTE_ADDS } {
                    let window = [(); 50].map(|()| endpoint.fetch_atomic(&word, 0, AtomicOp::Add(1_u64)));
                    seen.extend(window.into_iter().flat_map(|add| end(add).unwrap().value.to_ne_bytes()));
                }
                line.say(&seen);
            })
            .0
        };
        let mut adders = [TCP, TCP, MM, MM].map(adder);
        let mut seen = Vec::new();
        serve_until(&owner, || {
            seen.push(region.atomic(0, AtomicOp::Add(1_u64)).unwrap());
            adders[..2].iter().all(|adder| adder.line.has_news())
        });
        adders[2..].iter_mut().for_each(|adder| adder.line.say(b"enough"));
        for adder in &mut adders {
            seen.extend(adder.line.hear().as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes)));
        }
        assert_eq!(region.atomic(0, AtomicOp::Add(0_u64)).unwrap(), seen.len() as u64);
        let mut was_seen = vec![false; seen.len()];
        assert!(seen.iter().all(|&old| !std::mem::replace(&mut was_seen[old as usize], true)), "an add was lost");
    });
}
