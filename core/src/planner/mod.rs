//! The planner: a pure function from two sides' capabilities to a threshold table.
//!
//! [`search`] lists every route through the graph of memory classes, [`route`] prices each as a line in the size, and
//! [`table`] takes their lower envelope. [`explain`] says the same in words, with what was rejected and why.
//! [`rivals`] names the runners-up, for the endpoints to time.

mod explain;
mod model;
mod rivals;
mod route;
mod search;
mod table;
#[cfg(test)]
mod tests;

pub use explain::{Explanation, Measurement, Rejection, Threshold};
pub(crate) use model::{
    Buffer, DeviceModel, Disabled, End, Goal, Hop, Lane, Part, Policy, Problem, Side, Stage, Wish, is_name,
};
pub(crate) use rivals::{Rivals, SHORTEST_TIMED};
pub(crate) use route::{MAX_PAYLOAD, Rail, Route};
pub(crate) use table::Table;
