//! Conformance and every operation, on each provider.

use crate::operations::{run, run_up_to};
use crate::processes::Changes;
use crate::rig::Pair;
use crate::setup::{conforms, on_each};

on_each!(conforms);
on_each!(by_the_planners_routes);
on_each!(by_each_forced_route);

fn by_the_planners_routes(changes: Changes) {
    run(&Pair::new(changes), "libfabric/");
}

fn by_each_forced_route(changes: Changes) {
    let has_gets = !changes.contains(&("libfabric.providers", "opx"));
    for route in ["frames"].into_iter().chain(has_gets.then_some("get")) {
        let pair = Pair::new(&[changes, &[("route", route), ("rendezvous_threshold", "0")]].concat());
        run_up_to(&pair, &format!("rendezvous libfabric/ {route}"), 16 << 10);
    }
}
