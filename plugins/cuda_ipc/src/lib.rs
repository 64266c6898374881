//! Laneway's transport between the NVIDIA GPUs of one host.

laneway_plugin_api::export_plugin!(transport "cuda_ipc": laneway_gpu_ipc::Gpus<laneway_cuda::Cuda>);
