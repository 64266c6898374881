//! The public API between real processes, on loopback and in namespaces that the tests make.

mod exits;
mod footprint;
mod handshakes;
mod huge;
mod kills;
mod networks;
mod patience;
mod plugins;
mod regions;
mod rig;
mod rights;
mod stops;
mod strangers;
mod trust;
mod warnings;
