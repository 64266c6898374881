//! Tests of Laneway as vendors and C runtimes get it.
