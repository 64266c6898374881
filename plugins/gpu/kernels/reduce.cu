// Combines arrays by element. HIP compiles this at run time. After a change, regenerate the PTX with CUDA 12.0, the
// oldest driver served:
//
//     nvcc -ptx -arch=compute_60 reduce.cu -o ../../cuda/kernels/reduce.ptx

typedef unsigned long long u64;

enum Operation { SUM = 1, PRODUCT, MINIMUM, MAXIMUM, BIT_AND, BIT_OR, BIT_XOR, AND, OR, XOR };
enum Element { UNSIGNED = 1, SIGNED, FLOAT, BFLOAT };

// The plugin ABI's combination, and its arrays: the inputs, and then the outputs.
struct Work {
    unsigned operation;
    unsigned short element, width;
    u64 count, inputs, used, arrays[32];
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
#ifdef __HIP__
    static __device__ float widen(Bits bits) { return __builtin_bit_cast(_Float16, bits); }
    static __device__ Bits narrow(float value) { return __builtin_bit_cast(Bits, (_Float16)value); }
#else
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
#endif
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

template <class Format, class Bits = typename Format::Bits> struct Arithmetic {
    static __device__ Bits apply(unsigned operation, Bits left, Bits right) {
        if (operation == SUM) return Format::narrow(Format::widen(left) + Format::widen(right));
        if (operation == PRODUCT) return Format::narrow(Format::widen(left) * Format::widen(right));
        return (operation == MINIMUM ? Format::is_less(right, left) : Format::is_less(left, right)) ? right : left;
    }
};

template <class Bits, class Computed> struct Integers {
    static __device__ Bits apply(unsigned operation, Bits left, Bits right) {
        if (operation <= MAXIMUM) return Arithmetic<Native<Bits, Computed>>::apply(operation, left, right);
        if (operation >= AND) left = left != 0, right = right != 0, operation -= AND - BIT_AND;
        return operation == BIT_AND ? left & right : operation == BIT_OR ? left | right : left ^ right;
    }
};

// A thread reads all inputs of an element before it writes any output, which may therefore be an input.
template <class Bits, class Rules> __device__ __forceinline__ void combine(const Work &work) {
#pragma unroll 1
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < work.count; at += (u64)gridDim.x * blockDim.x) {
        Bits result = ((const Bits *)work.arrays[0])[at];
#pragma unroll 1
        for (unsigned array = 1; array < work.inputs; array++)
            result = Rules::apply(work.operation, result, ((const Bits *)work.arrays[array])[at]);
#pragma unroll 1
        for (unsigned array = work.inputs; array < work.used; array++) ((Bits *)work.arrays[array])[at] = result;
    }
}

template <class Bits, class Computed> __device__ __forceinline__ void integers(const Work &work) {
    combine<Bits, Integers<Bits, Computed>>(work);
}

template <class Format> __device__ __forceinline__ void floats(const Work &work) {
    combine<typename Format::Bits, Arithmetic<Format>>(work);
}

// The host has checked the operation, the format and the alignment.
extern "C" __global__ void reduce(const Work work) {
    switch (work.element * 16 + work.width) {
    case UNSIGNED * 16 + 1: return integers<unsigned char, unsigned>(work);
    case UNSIGNED * 16 + 2: return integers<unsigned short, unsigned>(work);
    case UNSIGNED * 16 + 4: return integers<unsigned, unsigned>(work);
    case UNSIGNED * 16 + 8: return integers<u64, u64>(work);
    case SIGNED * 16 + 1: return integers<signed char, unsigned>(work);
    case SIGNED * 16 + 2: return integers<short, unsigned>(work);
    case SIGNED * 16 + 4: return integers<int, unsigned>(work);
    case SIGNED * 16 + 8: return integers<long long, u64>(work);
    case FLOAT * 16 + 2: return floats<Half>(work);
    case FLOAT * 16 + 4: return floats<Native<float, float>>(work);
    case FLOAT * 16 + 8: return floats<Native<double, double>>(work);
    case BFLOAT * 16 + 2: return floats<Bfloat>(work);
    }
}
