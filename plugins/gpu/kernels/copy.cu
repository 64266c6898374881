// Copies many pieces in one launch. HIP compiles this at run time. After a change, regenerate the PTX with CUDA 12.0,
// the oldest driver served:
//
//     nvcc -ptx -arch=compute_60 copy.cu -o ../../cuda/kernels/copy.ptx
//
// The blocks of one column of the grid share its pieces. src/gather.rs and src/kernel.rs have the same layouts.

typedef unsigned long long u64;

struct Piece { u64 source, destination, length; };

// Lets the host revoke the launches of a stream: it raises the epoch, and then waits until no block is active.
struct Guard {
    // The epoch in the high half and the active blocks in the low, so that one atomic both enters and checks.
    u64 state;
    // How many blocks of a launch that has a flag have copied.
    unsigned finished;
};

__device__ Guard guards[4096];

struct Launch {
    Guard *guard;
    // Where the last block stores `value`, or null.
    volatile unsigned *flag;
    unsigned epoch, value;
    // Whether all destinations are in this GPU's memory, for which a cheaper fence is enough.
    u64 is_local;
};

template <int COUNT> struct List { Launch launch; Piece pieces[COUNT]; };
// A column takes `share` pieces of the `count`, and at most 32.
struct Table { Launch launch; const Piece *pieces; unsigned count, share; };

// Copies whole words where the two addresses are aligned alike, and the bytes before and after those singly.
template <class Word> __device__ void copy_words(const char *from, char *to, u64 length) {
    u64 first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
    u64 head = min(length, -(u64)to % sizeof(Word));
    u64 words = (length - head) / sizeof(Word), tail = head + words * sizeof(Word);
    if (first < head) to[first] = from[first];
    if (tail + first < length) to[tail + first] = from[tail + first];
    auto source = (const Word *)(from + head);
    auto destination = (Word *)(to + head);
    u64 at = first;
    // Two loads in flight keep the memory busy.
#pragma unroll 1
    for (; at + step < words; at += 2 * step) {
        Word one = source[at], other = source[at + step];
        destination[at] = one, destination[at + step] = other;
    }
    if (at < words) destination[at] = source[at];
}

__device__ void copy(Piece piece) {
    auto from = (const char *)piece.source;
    auto to = (char *)piece.destination;
    u64 skew = piece.source ^ piece.destination;
    if (skew % 16 == 0) copy_words<uint4>(from, to, piece.length);
    else if (skew % 4 == 0) copy_words<unsigned>(from, to, piece.length);
    else copy_words<char>(from, to, piece.length);
}

// Runs a block's work, unless its launch has been revoked. Then it touches nothing but the guard.
template <class Work> __device__ void guarded(Launch launch, Work work) {
    bool is_first = threadIdx.x == 0;
    if (__syncthreads_or(is_first && atomicAdd(&launch.guard->state, 1) >> 32 == launch.epoch)) {
        work();
        __syncthreads();
        if (is_first) {
            if (launch.is_local) __threadfence();
            else __threadfence_system();
            unsigned last = gridDim.x * gridDim.y - 1;
            if (launch.flag && atomicInc(&launch.guard->finished, last) == last) {
                __threadfence_system();
                *launch.flag = launch.value;
                __threadfence_system();
            }
        }
    }
    if (is_first) atomicAdd(&launch.guard->state, -1ull);
}

// A launch takes longer the more room its parameters have, which is at most 4 KiB.
extern "C" __global__ void copy_few(const List<32> list) {
    Piece piece = list.pieces[blockIdx.x];
    guarded(list.launch, [=] { copy(piece); });
}

extern "C" __global__ void copy_list(const List<169> list) {
    Piece piece = list.pieces[blockIdx.x];
    guarded(list.launch, [=] { copy(piece); });
}

// The table is in pinned host memory. Each read of that crosses the bus, so a block reads its pieces at once.
extern "C" __global__ void copy_table(const Table table) {
    __shared__ Piece pieces[32];
    unsigned first = blockIdx.x * table.share, count = min(table.share, table.count - first);
    guarded(table.launch, [=] {
        if (threadIdx.x < 3 * count) ((u64 *)pieces)[threadIdx.x] = ((const u64 *)(table.pieces + first))[threadIdx.x];
        __syncthreads();
#pragma unroll 1
        for (unsigned at = 0; at < count; at++) copy(pieces[at]);
    });
}
