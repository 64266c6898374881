//! Paired comparisons of Laneway with its peers.
