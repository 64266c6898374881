//! Laneway's memory engine for ROCm memory.

laneway_plugin_api::export_plugin!(memory_engine "rocm_copy": laneway_gpu_copy::Engine<laneway_rocm::Rocm>);
