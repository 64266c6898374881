//! The targets without libFuzzer.

use crate::Target;

/// Runs a target on its seeds, and on seeds with a few bytes changed.
fn survives(name: &str, changed: usize) {
    let (target, mut rng) = (Target::named(name), fastrand::Rng::with_seed(1));
    let seeds = (target.seeds)();
    seeds.iter().for_each(|seed| target.check(seed));
    for _ in 0..changed {
        let mut input = rng.choice(&seeds).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..input.len());
            match rng.u8(..4) {
                0 => drop(input.splice(at..at, vec![0xff; rng.usize(..10)])),
                1 => input[at] ^= 1 << rng.u8(..8),
                _ => input[at] = rng.u8(..),
            }
        }
        target.check(&input);
    }
}

#[test]
fn no_address_does_harm() {
    survives("address", 500);
}

#[test]
fn no_remote_key_does_harm() {
    survives("key", 100);
}

#[test]
fn no_handshake_does_harm() {
    survives("handshake", 100);
}

#[test]
fn no_frames_do_harm() {
    survives("frames", 100);
}

#[test]
fn no_settings_do_harm() {
    survives("settings", 1000);
}

#[test]
fn no_corrupt_ring_does_harm() {
    survives("ring", 300);
}

#[test]
fn advice_on_a_misspelt_variable_escapes_its_control_characters() {
    Target::named("settings").check(b"\x01TC\x10_PO\x01TC\x10_PO.T_RANGE=0");
}
