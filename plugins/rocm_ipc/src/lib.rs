//! Laneway's transport between the AMD GPUs of one host.

laneway_plugin_api::export_plugin!(transport "rocm_ipc": laneway_gpu_ipc::Gpus<laneway_rocm::Rocm>);
