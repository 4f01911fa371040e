// The passes around cuFFT, and a kernel that does a whole small transform in one thread.
//
// Macros: REAL (float or double); KIND, WIDTH, IS_COMPLEX, BIG_END, ZERO and GAIN for the stored
// samples; TWO_SIDED, INVERSE and POWER for the result; SMALL, SMALL_THREADS, COSINES and SINES
// when the size is at most 32.

typedef REAL real;
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned char u8;

enum { FLOAT, INT, UINT, ULAW, ALAW };

struct alignas(2 * sizeof(real)) cplx {
    real re, im;
};

// Both structs mirror a dtype in cuda.py.
struct Input {
    const u8* bytes;
    const real* weights;  // null for 1
    i64 samples;          // later ones are zero
    i64 frames, size, hop, roll, stored_channels, first_channel, channels;
};

struct Output {
    u64* bad_frames;
    i64 bins, roll;
    i64 doubled_below;  // bins from 1 up to this one count twice
    double scale;
    double db_floor;  // 0 for linear power
};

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
    if (KIND == INT) return (real)((i64)(bits << (64 - 8 * WIDTH)) >> (64 - 8 * WIDTH)) * (real)GAIN;
    return expand_g711(bits) * (real)GAIN;
}

// Element `j` of a row, decoded and weighted. Rows go channel by channel.
__device__ __forceinline__ cplx load(const Input& in, i64 row, i64 j) {
    i64 channel = in.channels == 1 ? 0 : row / in.frames;
    i64 rolled = j + in.roll - (j + in.roll < in.size ? 0 : in.size);
    i64 sample = (row - channel * in.frames) * in.hop + rolled;
    if (sample >= in.samples) return {0, 0};
    i64 index = sample * in.stored_channels + in.first_channel + channel;
    const u8* at = in.bytes + index * (IS_COMPLEX ? 2 * WIDTH : WIDTH);
    real weight = in.weights ? in.weights[j] : 1;
    return {decode(at) * weight, IS_COMPLEX ? decode(at + WIDTH) * weight : 0};
}

// Bin 0 sums the frame, so it shows a NaN or an infinity anywhere in it.
__device__ __forceinline__ bool is_good(cplx bin0) { return isfinite(bin0.re) && isfinite(bin0.im); }

__device__ __forceinline__ i64 bin_at(const Output& out, i64 position) {
    return position - out.roll + (position < out.roll ? out.bins : 0);
}

__device__ __forceinline__ void store(const Output& out, void* rows, i64 index, i64 bin, cplx x) {
    if (bin == 0 && out.bad_frames && !is_good(x)) atomicAdd(out.bad_frames, 1ULL);
    if (!POWER) {
        ((cplx*)rows)[index] = x;
        return;
    }
    real power = (x.re * x.re + x.im * x.im) * (real)out.scale;
    if (bin > 0 && bin < out.doubled_below) power *= 2;
    // Not fmax, which would turn NaN into the floor.
    if (out.db_floor) power = 10 * log10(power < (real)out.db_floor ? (real)out.db_floor : power);
    ((real*)rows)[index] = power;
}

extern "C" __global__ void make_frames(Input in, void* frames) {
    i64 index = THREAD_INDEX, row = index / in.size;
    if (row >= in.channels * in.frames) return;
    cplx x = load(in, row, index - row * in.size);
    if (TWO_SIDED) ((cplx*)frames)[index] = x;
    else ((real*)frames)[index] = x.re;
}

extern "C" __global__ void make_rows(const cplx* spectra, i64 count, Output out, void* rows) {
    i64 index = THREAD_INDEX, row = index / out.bins;
    if (row >= count) return;
    i64 bin = bin_at(out, index - row * out.bins);
    store(out, rows, index, bin, spectra[row * out.bins + bin]);
}

// A reduction takes two passes and no atomics, so that every run gives the same bits. Each group
// of frames is cut into `parts` runs of `run` frames. The slot after the last bin counts the good
// frames. The first group began `phase` frames before this chunk.
extern "C" __global__ void reduce_runs(const cplx* spectra, i64 channels, i64 frames, i64 bins,
                                       i64 group, i64 phase, i64 groups, i64 parts, i64 run,
                                       i64 is_max, double* partial) {
    i64 index = THREAD_INDEX, bin = index % (bins + 1), rest = index / (bins + 1);
    i64 part = rest % parts, g = rest / parts % groups, channel = rest / parts / groups;
    if (channel >= channels) return;
    i64 first = max(0LL, g * group - phase) + part * run;
    i64 last = min(min(first + run, (g + 1) * group - phase), frames);
    const cplx* row = spectra + (channel * frames + first) * bins;
    double total = 0;
#pragma unroll 4
    for (i64 frame = first; frame < last; frame++, row += bins) {
        cplx x = row[bin < bins ? bin : 0];
        double value = bin < bins ? (double)x.re * x.re + (double)x.im * x.im : 1;
        if (!is_good(row[0])) value = 0;
        total = is_max && bin < bins ? fmax(total, value) : total + value;
    }
    partial[index] = total;
}

extern "C" __global__ void reduce_parts(const double* partial, i64 count, i64 bins, i64 parts,
                                        i64 is_max, double* sums) {
    i64 index = THREAD_INDEX, bin = index % (bins + 1), row = index / (bins + 1);
    if (row >= count) return;
    double total = 0;
#pragma unroll 8
    for (i64 part = 0; part < parts; part++) {
        double value = partial[(row * parts + part) * (bins + 1) + bin];
        total = is_max && bin < bins ? fmax(total, value) : total + value;
    }
    sums[index] = total;
}

#ifdef SMALL

// x times exp(∓2πi turn / SMALL). `turn` is a constant once the loops are unrolled.
__device__ __forceinline__ cplx rotate(cplx x, int turn) {
    const real cosines[] = {COSINES}, sines[] = {SINES};
    turn = (INVERSE ? turn : SMALL - turn % SMALL) % SMALL;
    if (turn == 0) return x;
    if (2 * turn == SMALL) return {-x.re, -x.im};
    if (4 * turn == SMALL) return {-x.im, x.re};
    if (4 * turn == 3 * SMALL) return {x.im, -x.re};
    real c = cosines[turn], s = sines[turn];
    return {x.re * c - x.im * s, x.re * s + x.im * c};
}

__device__ constexpr int least_factor(int n, int from = 2) {
    return n % from == 0 ? from : least_factor(n, from + 1);
}

// Decimation in time by the least factor. Every index is a constant, so all stays in registers.
template <int N>
__device__ __forceinline__ void transform(const cplx* x, cplx* y) {
    constexpr int STRIDE = SMALL / N;
    if constexpr (N == 1) {
        y[0] = x[0];
    } else {
        constexpr int P = least_factor(N), M = N / P;
#pragma unroll
        for (int r = 0; r < P; r++) transform<M>(x + r * STRIDE, y + r * M);
#pragma unroll
        for (int k = 0; k < M; k++) {
            cplx terms[P];
#pragma unroll
            for (int r = 0; r < P; r++) terms[r] = rotate(y[r * M + k], r * k * STRIDE);
#pragma unroll
            for (int q = 0; q < P; q++) {
                cplx sum = terms[0];
#pragma unroll
                for (int r = 1; r < P; r++) {
                    cplx term = rotate(terms[r], r * q * (SMALL / P));
                    sum = {sum.re + term.re, sum.im + term.im};
                }
                y[q * M + k] = sum;
            }
        }
    }
}

// A block loads and stores its rows together, in memory order, through a shared tile.
extern "C" __global__ void __launch_bounds__(SMALL_THREADS)
small_rows(Input in, Output out, void* rows) {
    constexpr int BINS = TWO_SIDED ? SMALL : SMALL / 2 + 1;
    constexpr int PITCH = SMALL | 1;  // odd, so that threads' rows fall in different banks
    __shared__ cplx tile[SMALL_THREADS * PITCH];
    i64 first = blockIdx.x * (i64)SMALL_THREADS;
    int count = min((i64)SMALL_THREADS, in.channels * in.frames - first);

#pragma unroll 8
    for (int i = threadIdx.x; i < count * SMALL; i += SMALL_THREADS)
        tile[i / SMALL * PITCH + i % SMALL] = load(in, first + i / SMALL, i % SMALL);
    __syncthreads();

    if (threadIdx.x < count) {
        cplx x[SMALL], y[SMALL], *mine = tile + threadIdx.x * PITCH;
#pragma unroll
        for (int j = 0; j < SMALL; j++) x[j] = mine[j];
        transform<SMALL>(x, y);
#pragma unroll
        for (int k = 0; k < BINS; k++) mine[k] = y[k];
    }
    __syncthreads();

    for (int i = threadIdx.x; i < count * BINS; i += SMALL_THREADS) {
        int bin = bin_at(out, i % BINS);
        store(out, rows, first * BINS + i, bin, tile[i / BINS * PITCH + bin]);
    }
}

#endif
