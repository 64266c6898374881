//! A libucp.so.0 that runs UCX's clients on Laneway.
