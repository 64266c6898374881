//! When each transport is used.

use laneway::{Class, Endpoint};
use laneway_testing::pair::{settings, worker};
use mlx5_stand_in::{Control, INFINIBAND};

use crate::rig::assert_carries;
use crate::setup::*;

fn lane(endpoint: Endpoint) -> String {
    endpoint.explain(Class::HOST, Class::HOST).unwrap().control_lane
}

#[test]
#[ignore = "needs libmlx5"]
fn neither_is_used_unless_the_settings_name_it() {
    let control = Control::take();
    let [ours, theirs] =
        [NEAR, FAR].map(|on| worker(&[("devices", &format!("lo,{}", on.name())), ("transports", "^mm")]));
    let endpoint = meet(&ours, &theirs);
    assert!(!lane(endpoint).contains("_mlx5/"), "{}", lane(endpoint));
    assert_eq!(control.census(NEAR).initiators, 0);
    assert_carries([&ours, &theirs], endpoint);
}

#[test]
#[ignore = "needs libmlx5"]
fn the_first_peers_get_queue_pairs_and_later_ones_dynamic_connections() {
    const BOTH: &str = "rc_mlx5,dc_mlx5";
    let control = Control::take();
    let (peers, hub) = (crowd(130, BOTH), worker_on(NEAR, BOTH, &[]));
    let endpoints: Vec<_> = peers.iter().map(|peer| meet(&hub, peer)).collect();
    let connected = endpoints.iter().take_while(|&&endpoint| lane(endpoint).starts_with(RC)).count();
    println!("the first {connected} peers have queue pairs");
    assert!((64..128).contains(&connected));
    assert!(endpoints[connected..].iter().all(|&endpoint| lane(endpoint).starts_with(DC)));
    assert_eq!(control.census(NEAR).connected, connected);
    let route = endpoints[129].route(1 << 20).unwrap();
    assert!(route.contains(DC), "{route}");
    assert_carries([&hub, &peers[129]], endpoints[129]);
}

#[test]
#[ignore = "needs libmlx5"]
fn one_port_is_one_rail_however_many_transports_drive_it() {
    let _control = Control::take();
    let pair = pair_on(INFINIBAND, "rc_verbs,rc_mlx5,dc_mlx5", &[]);
    let route = pair.out().route(1 << 30).unwrap();
    assert!(route.contains(RC) && route.matches("mlx5_0").count() == 1, "{route}");
}

#[test]
#[ignore = "needs libmlx5"]
fn an_adapter_without_dynamic_connections_says_so_and_falls_back() {
    let control = Control::take();
    control.withhold_dc();
    let [ours, theirs] = [NEAR, FAR].map(|device| worker_on(device, "rc_mlx5,dc_mlx5", &[]));
    assert!(lane(meet(&ours, &theirs)).starts_with(RC));
    assert!(refusal(&[]).contains("the adapter refuses dynamic connections"), "{}", refusal(&[]));
}

#[test]
#[ignore = "needs libmlx5"]
fn a_number_of_initiators_out_of_range_is_refused() {
    let _control = Control::take();
    for count in ["0", "65"] {
        let why = refusal(&[("dc_mlx5.initiators", count)]);
        assert!(why.contains(&format!("initiators cannot be {count}; expected 1 to 64")), "{why}");
    }
}

/// Why a worker that may use only `dc_mlx5` cannot be made, or cannot reach itself.
fn refusal(changes: Changes) -> String {
    let context = laneway::open_with(settings(&[&[("transports", DC), ("devices", "lo,mlx5_0")], changes].concat()));
    let reached = context.and_then(|context| {
        let worker = context.worker()?;
        Ok(laneway_testing::finish!([&worker], worker.connect(&worker.address())?.connected()).map(drop)?)
    });
    reached.unwrap_err().to_string()
}
