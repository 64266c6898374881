//! A software adapter, and tests of the mlx5 transports on it.
