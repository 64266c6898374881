//! Tests of the RDMA transports on soft-RoCE, in an emulated guest.
