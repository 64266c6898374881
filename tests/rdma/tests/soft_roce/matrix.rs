//! Every operation, from rxe0 to rxe1.

use crate::guest::Guest;
use crate::operations::{run, run_up_to};

/// Past the longest frame. The emulator is too slow to take every route through every size.
const LONGEST_FORCED: usize = 16 << 10;

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn by_the_planners_routes() {
    run(&Guest::enter().pair(&[]), "rc_verbs/");
}

#[test]
#[ignore = "needs the soft-RoCE guest"]
fn by_each_forced_route() {
    let guest = Guest::enter();
    for route in ["frames", "get", "put"] {
        let pair = guest.pair(&[("route", route), ("rendezvous_threshold", "0")]);
        run_up_to(&pair, &format!("rendezvous rc_verbs/ {route}"), LONGEST_FORCED);
    }
}
