//! The simulated plugins keep the contract, and the suite keeps the limits that they claim.

use laneway_conformance::{Subject, Verdict};
use laneway_plugin_api::abi::Entry;
use laneway_plugin_api::{Capability, Operation};
use laneway_sim::{Spec, World, engine_entry, transport_entry};

/// Runs the suite under a few seeds, and requires that the case `witness` is among those that apply.
fn check(spec: Spec, device: &str, witness: &str) {
    let is_engine = spec.engine.iter().any(|engine| engine.name == device);
    let (entry, setting): (Entry, _) =
        if is_engine { (engine_entry, "simdev.world") } else { (transport_entry, "sim.world") };
    for (seed, queue, max_delay) in [(1, 16, 3), (2, 1, 0), (3, 4, 9)] {
        let world = World::new(Spec { seed, queue, max_delay, ..spec.clone() });
        // SAFETY: the plugins are built with this ABI.
        let report = unsafe { Subject::link(entry, device) }.unwrap().with(setting, &world.id().to_string()).run();
        assert!(report.conforms() && report.0.contains(&(witness, Verdict::Passed)), "seed {seed}:\n{report}");
        assert_eq!(world.violations(), [""; 0], "seed {seed}");
        assert_eq!(world.leaks(), [""; 0], "seed {seed}");
    }
}

#[test]
fn bulk_conforms() {
    check(Spec::bulk().with_rails(2), "sim1", "bulk_data_is_placed_in_order_among_frames");
}

#[test]
fn offers_conform() {
    check(Spec::offer(), "sim0", "a_recall_ends_both_sides_alike");
}

#[test]
fn direct_accesses_conform() {
    check(Spec::direct(), "sim0", "a_revoked_grant_is_never_touched");
}

#[test]
fn remote_access_conforms_over_relayed_links() {
    let mut spec = Spec::rdma().relayed();
    spec.transport[0].capability(Operation::GET).alignment = 64;
    check(spec, "sim0", "atomics_return_the_old_value");
}

#[test]
fn the_engine_conforms() {
    check(Spec::frames().with_engine(2), "simdev1", "copies_move_every_byte");
    let mut spec = Spec::staged();
    spec.engine[0].capabilities.iter_mut().for_each(|copy| copy.flags = Capability::REGISTERED);
    check(spec, "simdev0", "copies_move_every_byte");
}
