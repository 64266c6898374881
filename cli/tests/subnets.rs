//! Choosing interfaces by subnet, on a host that the test makes.

mod common;

use common::{laneway, run};
use laneway_sandbox::{Host, as_root_of_a_namespace};

/// The interfaces that tcp uses.
fn chosen(devices: &str) -> String {
    let info = run(laneway("info --json").env("LANEWAY_DEVICES", devices)).object();
    let tcp = info["plugins"].as_array().unwrap().iter().find(|plugin| plugin["name"] == "tcp").unwrap();
    let used = tcp["devices"].as_array().unwrap().iter().filter(|device| device["problem"].is_null());
    let mut names: Vec<_> = used.map(|device| device["name"].as_str().unwrap()).collect();
    names.sort_unstable();
    names.join(" ")
}

#[test]
#[ignore = "needs namespaces"]
fn a_subnet_stands_for_the_interfaces_that_have_an_address_in_it() {
    as_root_of_a_namespace(|| {
        let host = Host::make();
        let interfaces = [("a", "10.1.0.1/24"), ("B", "10.2.0.1/24"), ("c", "192.168.0.1/24"), ("six", "fd01::1/64")];
        interfaces.into_iter().for_each(|(name, address)| host.dead_end(&format!("{name}0"), address));
        host.ip("address add 172.20.0.1/16 dev c0 label c0:1; address add fe80::7/64 dev a0 nodad");
        for (devices, names) in [
            ("10.0.0.0/8", "B0 a0"),
            ("10.1.0.99/24, lo", "a0 lo"),
            ("10.2.0.1", "B0"),
            ("172.16.0.0/12", "c0"),
            ("FD00::/8", "six0"),
            ("fe80::7/128", "a0"),
            ("^10.0.0.0/8", "c0 lo six0"),
            ("^10.0.0.0/8,fd00::/8", "c0 lo"),
            ("10.0.0.0/8,^10.2.0.0/16", "a0"),
            ("10.0.0.0/8,^a0", "B0"),
            ("*0,^192.168.0.0/16", "B0 a0 six0"),
            ("11.0.0.0/8", ""),
            ("^11.0.0.0/8", "B0 a0 c0 lo six0"),
        ] {
            assert_eq!(chosen(devices), names, "{devices}");
        }
        let explained = run(laneway("explain --transport tcp --json").env("LANEWAY_DEVICES", "10.2.0.0/16")).object();
        assert_eq!(explained["control_lane"], "tcp/B0");
    });
}
