//! The public API on the real plugins, within one process.

mod active;
mod bounds;
mod cancel;
mod causes;
mod closing;
mod connecting;
mod layouts;
mod listeners;
mod logs;
mod matrix;
mod misuse;
mod operations;
mod remote;
mod requests;
mod rig;
mod runtimes;
mod sleep;
mod streams;
mod synchronous;
mod tags;
mod tasks;
mod threads;
mod thresholds;
mod visibility;
