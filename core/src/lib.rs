//! Laneway's workers, planner and protocols.
