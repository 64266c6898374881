// Copies many pieces in one launch. After a change, regenerate copy.ptx with CUDA 12.0, the oldest driver served:
//
//     nvcc -ptx -arch=compute_60 copy.cu -o copy.ptx
//
// The blocks of one column of the grid share a piece. src/gather.rs has the same layouts.

typedef unsigned long long u64;

struct Piece { u64 source, destination, length; };

template <int COUNT> struct List { Piece pieces[COUNT]; };

// Copies whole words where the two addresses are aligned alike, and the bytes before and after those singly.
template <class Word> __device__ void copy_words(const char *from, char *to, u64 length) {
    u64 first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
    u64 head = min(length, -(u64)to % sizeof(Word));
    u64 words = (length - head) / sizeof(Word), tail = head + words * sizeof(Word);
    if (first < head) to[first] = from[first];
    if (tail + first < length) to[tail + first] = from[tail + first];
#pragma unroll 1
    for (u64 at = first; at < words; at += step) ((Word *)(to + head))[at] = ((const Word *)(from + head))[at];
}

__device__ void copy(Piece piece) {
    auto from = (const char *)piece.source;
    auto to = (char *)piece.destination;
    u64 skew = piece.source ^ piece.destination;
    if (skew % 16 == 0) copy_words<uint4>(from, to, piece.length);
    else if (skew % 4 == 0) copy_words<unsigned>(from, to, piece.length);
    else copy_words<char>(from, to, piece.length);
}

// A launch takes longer the more room its parameters have, which is at most 4 KiB.
extern "C" __global__ void copy_few(const List<32> list) { copy(list.pieces[blockIdx.x]); }
extern "C" __global__ void copy_list(const List<170> list) { copy(list.pieces[blockIdx.x]); }

// The table is in pinned host memory. Each read of that crosses the bus, so a block reads its piece once.
extern "C" __global__ void copy_table(const Piece *table) {
    __shared__ u64 words[3];
    if (threadIdx.x < 3) words[threadIdx.x] = ((const u64 *)(table + blockIdx.x))[threadIdx.x];
    __syncthreads();
    copy({words[0], words[1], words[2]});
}
