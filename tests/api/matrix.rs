//! Every operation on every transport and forced route.

use laneway_testing::pair::worker;

use crate::operations::run;
use crate::rig::Pair;

macro_rules! matrix {
    ($($name:ident: $route:literal, [$($setting:literal = $value:literal),*];)*) => {$(
        #[test]
        fn $name() {
            run(&Pair::new(&[$(($setting, $value)),*]), $route);
        }
    )*};
}

matrix! {
    on_self: "self/", ["transports" = "self"];
    on_self_by_rendezvous: "rendezvous self/", ["transports" = "self", "rendezvous_threshold" = "0"];
    on_self_eagerly: "eager self/", ["transports" = "self", "rendezvous_threshold" = "inf"];
    on_mm: "mm/", [];
    on_mm_by_rendezvous: "rendezvous mm/", ["transports" = "mm", "rendezvous_threshold" = "0"];
    on_mm_eagerly: "eager mm/", ["transports" = "mm", "rendezvous_threshold" = "inf"];
    on_mm_by_offers: "mm/ offer", ["transports" = "mm", "route" = "offer"];
    on_mm_by_frames: "mm/ frames", ["route" = "mm/frames"];
    on_mm_without_cross_memory: "rendezvous mm/ frames",
        ["transports" = "mm", "mm.cross_memory" = "off", "rendezvous_threshold" = "0"];
    on_tcp: "tcp/", ["transports" = "tcp"];
    on_tcp_by_rendezvous: "rendezvous tcp/", ["transports" = "tcp", "rendezvous_threshold" = "0"];
    on_tcp_eagerly: "eager tcp/", ["transports" = "tcp", "rendezvous_threshold" = "inf"];
    on_tcp_by_frames: "tcp/ frames", ["transports" = "tcp", "route" = "frames"];
    on_tcp_in_bulk: "tcp/ bulk", ["transports" = "tcp", "route" = "bulk"];
    on_tcp_though_mm_is_faster: "tcp/", ["route" = "tcp"];
}

#[test]
fn on_mm_to_itself() {
    run(&Pair::join(worker(&[("transports", "mm")]), None), "mm/");
}

#[test]
fn on_tcp_to_itself() {
    run(&Pair::join(worker(&[("transports", "tcp")]), None), "tcp/");
}
