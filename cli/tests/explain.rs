//! `laneway explain`: its picture, its measurements, kinds of memory, and UCX's settings.

mod common;

use std::process::Command;

use common::{StandIn, laneway, run};
use serde_json::Value;

/// The explanation, and its picture.
fn drawn(command: &mut Command) -> (Value, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let explanation = run(command.args(["--json", "--svg"]).arg(file.path())).object();
    (explanation, std::fs::read_to_string(file).unwrap())
}

/// The name and the points of each curve of a class.
fn curves(svg: &str, class: &str) -> Vec<(String, Vec<(f64, f64)>)> {
    let picture = roxmltree::Document::parse(svg).unwrap();
    let point = |text: &str| text.split_once(',').map(|(x, y)| (x.parse().unwrap(), y.parse().unwrap())).unwrap();
    let curve = |it: roxmltree::Node| {
        let points = it.attribute("points").unwrap().split(' ').map(point).collect();
        (it.first_element_child().unwrap().text().unwrap().into(), points)
    };
    picture.descendants().filter(|it| it.attribute("class") == Some(class)).map(curve).collect()
}

fn names(rows: &Value) -> Vec<String> {
    rows.as_array().unwrap().iter().map(|row| row["route"].as_str().unwrap().into()).collect()
}

#[test]
fn the_picture_has_every_route_and_an_envelope_that_none_undercuts() {
    let (explanation, svg) = drawn(&mut laneway("explain --transport mm,tcp"));
    let (envelope, routes) = (curves(&svg, "envelope"), curves(&svg, "route"));
    assert_eq!(envelope.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>(), names(&explanation["thresholds"]));
    assert!(names(&explanation["routes"]).iter().all(|name| routes.iter().any(|(drawn, _)| drawn == name)));
    assert!(svg.contains(&format!(">{} B</text>", explanation["thresholds"][1]["first"])), "{svg}");

    // Time rises with size, and the picture's y runs downwards.
    let envelope: Vec<_> = envelope.into_iter().flat_map(|(_, points)| points).collect();
    for (name, points) in routes {
        for (x, y) in points {
            let before = envelope.iter().rfind(|point| point.0 <= x).unwrap();
            assert!(y <= before.1 + 0.5 && y > 0.0, "{name} at {x}");
        }
    }
}

#[test]
fn measured_costs_stand_beside_the_claimed_ones() {
    let explanation = run(&mut laneway("explain --transport mm --measure tag_bw --json")).object();
    let (measured, routes) = (&explanation["measured"], names(&explanation["routes"]));
    let is_first = |it: &&Value| it["size"] == 32 << 10;
    let first: Vec<_> = measured.as_array().unwrap().iter().filter(is_first).collect();
    assert!(names(measured).iter().all(|name| name.contains("mm")) && routes.contains(&names(measured)[0]));
    assert_eq!(first.iter().filter(|it| it["is_chosen"] == true).count(), 1, "{measured}");
    assert!(first.iter().all(|it| ["claimed_ns", "measured_ns"].iter().all(|key| it[key].as_f64().unwrap() > 0.0)));

    let mut forced = laneway("explain --transport mm --measure --json");
    assert_eq!(names(&run(forced.env("LANEWAY_RENDEZVOUS_THRESHOLD", "1k")).object()["measured"]), [""; 0]);
}

#[test]
fn ucx_settings_count_as_they_do_under_run() {
    let explain = |flags: &str, variables: &[(&str, &str)]| {
        run(laneway(&format!("explain --json {flags}")).envs(variables.iter().copied())).object()
    };
    let variables = [("UCX_TLS", "tcp,ugni"), ("UCX_RNDV_THRESH", "4k"), ("UCX_MPI_TLS", "sm")];
    for (flags, lane) in [("", "tcp/lo"), ("--prefix MPI --measure tag_bw", "mm/memory")] {
        let explanation = explain(flags, &variables);
        assert_eq!(explanation["control_lane"], lane);
        assert_eq!(explanation["thresholds"][1]["first"], 4096, "{explanation}");
        assert!(explanation["notes"].to_string().contains("UCX_RNDV_THRESH"), "{explanation}");
    }
    let plain = explain("", &[]);
    assert_eq!(explain("--native", &variables), plain);
    assert_eq!(explain("", &[("UCX_MEMTYPE_CACHE", "n")]), plain);
    assert_eq!(explain("", &[variables[0], ("LANEWAY_TRANSPORTS", "mm")])["control_lane"], plain["control_lane"]);
    run(laneway("explain").env("UCX_RNDV_THRESH", "big")).assert_fails(2, "UCX_RNDV_THRESH cannot be");
}

#[test]
fn a_picture_that_cannot_be_written_is_an_error() {
    run(&mut laneway("explain --svg /no/such/routes.svg")).assert_fails(1, "cannot write \"/no/such/routes.svg\"");
}

#[test]
fn device_memory_gets_the_routes_that_its_messages_take() {
    let driver = StandIn::new();
    let last_route = |flags: &str| {
        let (explanation, svg) = drawn(driver.add_to(&mut laneway(&format!("explain {flags}"))));
        let route = names(&explanation["thresholds"]).pop().unwrap();
        assert!(curves(&svg, "envelope").iter().any(|(name, _)| *name == route), "{svg}");
        route
    };
    assert_eq!(last_route("--memory cuda:0,cuda:1"), "rendezvous cuda_ipc/gpus offer");
    let staged = last_route("--memory host,cuda --transport tcp,cuda_copy");
    assert!(staged.starts_with("rendezvous tcp/lo") && staged.ends_with("cuda_copy from host+pinned"), "{staged}");
    let text = run(driver.add_to(&mut laneway("explain --memory cuda,host"))).text();
    assert!(text.starts_with("From cuda:0+exportable memory to host memory"), "{text}");
}

#[test]
fn memory_that_is_not_here_is_an_error() {
    run(&mut laneway("explain --memory abacus")).assert_fails(1, "there is no abacus:0 memory here");
    run(&mut laneway("explain --memory a,b,c")).assert_fails(2, "expected a kind of memory");
}
