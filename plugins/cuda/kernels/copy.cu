// Copies a list of pieces in one launch. After a change, regenerate copy.ptx with CUDA 12.0, the oldest driver served:
//
//     nvcc -ptx -arch=compute_60 copy.cu -o copy.ptx

typedef unsigned long long u64;

// As many as fit in the 4 KiB that a launch has for its parameters. src/copier.rs has the same layout.
struct List {
    struct { u64 source, destination, length; } pieces[170];
};

// Copies whole words where the two addresses are aligned alike, and the bytes before and after those singly.
template <class Word> __device__ void copy(const char *from, char *to, u64 length) {
    u64 first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
    u64 head = min(length, -(u64)to % sizeof(Word));
    u64 words = (length - head) / sizeof(Word), tail = head + words * sizeof(Word);
    if (first < head) to[first] = from[first];
    if (tail + first < length) to[tail + first] = from[tail + first];
#pragma unroll 1
    for (u64 at = first; at < words; at += step) ((Word *)(to + head))[at] = ((const Word *)(from + head))[at];
}

// The blocks of one column of the grid share a piece.
extern "C" __global__ void copy_pieces(const List list) {
    auto piece = list.pieces[blockIdx.x];
    auto from = (const char *)piece.source;
    auto to = (char *)piece.destination;
    u64 skew = piece.source ^ piece.destination;
    if (skew % 16 == 0) copy<uint4>(from, to, piece.length);
    else if (skew % 4 == 0) copy<unsigned>(from, to, piece.length);
    else copy<char>(from, to, piece.length);
}
