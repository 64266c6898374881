// Preloaded into a process, keeps GPU 0 busy with kernels of that process's own: 100 µs each, one block to a processor.
//
//     nvcc -O2 -shared -Xcompiler -fPIC busy.cu -o busy.so

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

__global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}

static std::atomic<bool> is_exiting;

static void need(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "busy.so: %s\n", cudaGetErrorString(status));
    _Exit(1);
}

static void launch_until_exit() {
    int processors, kilohertz;
    cudaStream_t stream;
    need(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    need(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, 0));
    need(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    while (!is_exiting) {
        for (int launch = 0; launch < 16; launch++) spin<<<processors, 256, 0, stream>>>(kilohertz / 10);
        need(cudaGetLastError());
        need(cudaStreamSynchronize(stream));
    }
}

static struct Load {
    std::thread launcher;
    // The runtime starts first, so that it ends after this does.
    Load() { need(cudaFree(nullptr)), launcher = std::thread(launch_until_exit); }
    ~Load() { is_exiting = true, launcher.join(); }
} load;
