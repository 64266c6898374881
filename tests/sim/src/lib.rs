//! Simulated plugins for Laneway's tests.
