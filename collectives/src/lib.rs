//! Groups and collectives for Laneway.
