//! Tests of unmodified UCX clients on Laneway.
