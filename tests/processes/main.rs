//! The public API between real processes, on loopback and in namespaces that the tests make.

mod confinement;
mod exits;
mod footprint;
mod greed;
mod guests;
mod handshakes;
mod hosts;
mod huge;
mod kills;
mod networks;
mod patience;
mod plugins;
mod referrals;
mod regions;
mod rig;
mod rights;
mod shortages;
mod stops;
mod strangers;
mod trust;
