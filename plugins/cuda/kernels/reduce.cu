// Combines two arrays by element. After a change, regenerate reduce.ptx with CUDA 12.0, the oldest driver served:
//
//     nvcc -ptx -arch=compute_60 reduce.cu -o reduce.ptx

typedef unsigned long long u64;

enum Operation { SUM = 1, PRODUCT, MINIMUM, MAXIMUM };
enum Element { UNSIGNED = 1, SIGNED, FLOAT, BFLOAT };

// The plugin ABI's structure of this name.
struct Reduction {
    unsigned operation;
    unsigned short element, width;
    u64 left, right, destination, count;
};

// A format widens its bits to a value that arithmetic works on, and narrows the result. Integers wrap as unsigned ones.
template <class Stored, class Computed> struct Native {
    typedef Stored Bits;
    static __device__ Computed widen(Bits bits) { return bits; }
    static __device__ Bits narrow(Computed value) { return value; }
    static __device__ bool is_less(Bits a, Bits b) { return a < b; }
};

struct Half {
    typedef unsigned short Bits;
    static __device__ float widen(Bits bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static __device__ Bits narrow(float value) {
        Bits bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
    static __device__ bool is_less(Bits a, Bits b) { return widen(a) < widen(b); }
};

struct Bfloat {
    typedef unsigned short Bits;
    static __device__ float widen(Bits bits) { return __uint_as_float((unsigned)bits << 16); }
    // To nearest, and to even at a tie. Rounding a NaN could carry into its sign.
    static __device__ Bits narrow(float value) {
        unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    static __device__ bool is_less(Bits a, Bits b) { return widen(a) < widen(b); }
};

template <class Format> __device__ void combine(const Reduction &work) {
    typedef typename Format::Bits Bits;
#pragma unroll 1
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < work.count; at += (u64)gridDim.x * blockDim.x) {
        Bits left = ((const Bits *)work.left)[at], right = ((const Bits *)work.right)[at];
        Bits &result = ((Bits *)work.destination)[at];
        if (work.operation == SUM) result = Format::narrow(Format::widen(left) + Format::widen(right));
        else if (work.operation == PRODUCT) result = Format::narrow(Format::widen(left) * Format::widen(right));
        else if (work.operation == MINIMUM) result = Format::is_less(right, left) ? right : left;
        else result = Format::is_less(left, right) ? right : left;
    }
}

// The host has checked the operation, the format and the alignment.
extern "C" __global__ void reduce(const Reduction work) {
    switch (work.element * 16 + work.width) {
    case UNSIGNED * 16 + 1: return combine<Native<unsigned char, unsigned>>(work);
    case UNSIGNED * 16 + 2: return combine<Native<unsigned short, unsigned>>(work);
    case UNSIGNED * 16 + 4: return combine<Native<unsigned, unsigned>>(work);
    case UNSIGNED * 16 + 8: return combine<Native<u64, u64>>(work);
    case SIGNED * 16 + 1: return combine<Native<signed char, unsigned>>(work);
    case SIGNED * 16 + 2: return combine<Native<short, unsigned>>(work);
    case SIGNED * 16 + 4: return combine<Native<int, unsigned>>(work);
    case SIGNED * 16 + 8: return combine<Native<long long, u64>>(work);
    case FLOAT * 16 + 2: return combine<Half>(work);
    case FLOAT * 16 + 4: return combine<Native<float, float>>(work);
    case FLOAT * 16 + 8: return combine<Native<double, double>>(work);
    case BFLOAT * 16 + 2: return combine<Bfloat>(work);
    }
}
