//! Laneway's memory engine for CUDA memory.

laneway_plugin_api::export_plugin!(memory_engine "cuda_copy": laneway_gpu_copy::Engine<laneway_cuda::Cuda>);
