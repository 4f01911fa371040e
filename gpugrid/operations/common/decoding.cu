// Stored samples as numbers. Kernels that read samples are compiled after this file.
//
// Macros: REAL (float or double); KIND, WIDTH, BITS, IS_COMPLEX, BIG_END, ZERO and GAIN.

typedef REAL real;
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned char u8;

enum { FLOAT, INT, UINT, ULAW, ALAW };

#define THREAD_INDEX (blockIdx.x * (i64)blockDim.x + threadIdx.x)

__device__ __forceinline__ u64 stored_bits(const u8* at) {
    if (!BIG_END && WIDTH == 2) return *(const unsigned short*)at;
    if (!BIG_END && WIDTH == 4) return *(const unsigned*)at;
    if (!BIG_END && WIDTH == 8) return *(const u64*)at;
    u64 bits = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) bits = bits << 8 | at[BIG_END ? i : WIDTH - 1 - i];
    return bits;
}

__device__ __forceinline__ int expand_g711(int byte) {
    int code = byte ^ (KIND == ULAW ? 0xFF : 0x55);
    int exponent = code >> 4 & 7, mantissa = code & 15, sign = code & 0x80 ? -1 : 1;
    int biased = (8 * mantissa + 132) << exponent;
    if (KIND == ULAW) return sign * (biased - 132);
    return -sign * (exponent ? biased : 16 * mantissa + 8);
}

__device__ __forceinline__ float expand_half(unsigned bits) {
    unsigned magnitude = (bits & 0x7FFF) << 13;
    float value = (bits & 0x7C00) == 0x7C00 ? __uint_as_float(magnitude | 0x7F800000)
                                            : __uint_as_float(magnitude + 0x38000000);
    // From the integer, because CuPy has the compiler flush subnormal floats to zero.
    if ((bits & 0x7C00) == 0) value = (bits & 0x3FF) * 0x1p-24f;
    return bits & 0x8000 ? -value : value;
}

__device__ __forceinline__ real decode(const u8* at) {
    u64 bits = stored_bits(at);
    if (KIND == FLOAT && WIDTH == 8) return __longlong_as_double(bits);
    if (KIND == FLOAT && WIDTH == 4) return __uint_as_float(bits);
    if (KIND == FLOAT) return expand_half(bits);
    if (KIND == UINT) return ((real)bits - (real)ZERO) * (real)GAIN;
    if (KIND == INT) return (real)((i64)(bits << (64 - BITS)) >> (64 - BITS)) * (real)GAIN;
    return expand_g711(bits) * (real)GAIN;
}
