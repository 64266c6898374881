//! The transport through its ABI, with real second processes wherever that matters.

mod direct;
mod frames;
mod links;
mod offers;
mod regions;
mod rig;
mod signals;

laneway_conformance::suite!(laneway_mm::entry, "memory");

mod without_cross_memory {
    laneway_conformance::suite!(laneway_mm::entry, "memory", "mm.cross_memory" => "false");
}
