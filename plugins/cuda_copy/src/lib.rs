//! Laneway's memory engine for CUDA memory: it recognises device pointers, allocates, copies and reduces.
//!
//! Its one device stands for all GPUs, since counting them would initialise CUDA in a process that may never use one.

mod batch;
mod domain;
mod port;
mod queue;

laneway_plugin_api::export_plugin!(memory_engine "cuda_copy": domain::Engine);
