//! What Laneway's RDMA transports share.

pub mod sys;
