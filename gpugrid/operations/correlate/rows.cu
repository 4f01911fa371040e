// Blocks and templates as rows of doubles, and what blocks.py finds out about them on the CPU.
//
// Compiled after decoding.cu. Macros: PEARSON and QUIET. A thread block has at most 512 threads, a
// power of two.

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(512)

// Python passes the structs here and in scores.cu by their layout: see launching.py.
struct Excerpt {
    const u8* bytes;
    i64 samples, first, channels, channel;
};

struct Facts {
    double spread, level;  // the norm about the mean; the mean's magnitude, unless it was removed
    double norm;
    double heaviest;  // of the weights
    i64 missing;      // samples that are not finite
    i64 has_quiet;
};

struct Sums {
    double re, im, squares;
};

INLINE Sums operator+(Sums a, Sums b) { return {a.re + b.re, a.im + b.im, a.squares + b.squares}; }

INLINE double not_a_number() { return __longlong_as_double(0x7FF8000000000000LL); }

INLINE bool is_finite(double2 x) { return isfinite(x.x) && isfinite(x.y); }

// The first sample of the window at `offset`.
INLINE double2 sample_at(const Excerpt& in, i64 offset) {
    i64 sample = offset - in.first;
    if (sample < 0) return {0, 0};
    if (sample >= in.samples) return {not_a_number(), 0};
    const u8* at = in.bytes + (sample * in.channels + in.channel) * (IS_COMPLEX ? 2 : 1) * WIDTH;
    return {decode(at), IS_COMPLEX ? decode(at + WIDTH) : 0};
}

INLINE Sums about(double2 x, double2 origin) {
    double re = x.x - origin.x, im = IS_COMPLEX ? x.y - origin.y : 0;
    return {re, im, re * re + im * im};
}

INLINE Sums sum_over_threads(Sums mine, Sums* shared) {
    __syncthreads();
    shared[threadIdx.x] = mine;
    for (int half = blockDim.x / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) shared[threadIdx.x] = shared[threadIdx.x] + shared[threadIdx.x + half];
    }
    __syncthreads();
    return shared[0];
}

// For each of a row's first `count` places, the first one from there on that is not finite.
INLINE void find_missing(const Excerpt& in, i64 start, int size, int count, int* next_missing) {
    __shared__ int firsts[512];
    int run = size / blockDim.x, low = threadIdx.x * run, next = size;
    for (int n = low + run - 1; n >= low; n--)
        if (!is_finite(sample_at(in, start + n))) next = n;
    firsts[threadIdx.x] = next;
    __syncthreads();
    next = size;
    for (int other = threadIdx.x + 1; other < blockDim.x; other++) next = min(next, firsts[other]);
    for (int n = low + run - 1; n >= low; n--) {
        if (!is_finite(sample_at(in, start + n))) next = n;
        if (n < count) next_missing[n] = next;
    }
}

// One thread block for each row: `length` samples from its start, padded with zeros to `size`.
// Samples that are not finite count as the mean. `next_missing` is set only for rows with any.
KERNEL load_rows(Excerpt in, const i64* starts, i64 length, i64 size, i64 step, double2* rows,
                 Facts* facts, int* next_missing) {
    __shared__ Sums shared[512];
    i64 row = blockIdx.x, start = starts[row];
    Sums sums = {};  // with a count in place of the squares
    for (int n = threadIdx.x; n < length; n += blockDim.x) {
        double2 x = sample_at(in, start + n);
        if (is_finite(x)) sums = sums + Sums{x.x, x.y, 1};
    }
    sums = sum_over_threads(sums, shared);
    double count = fmax(sums.squares, 1.0);
    i64 missing = length - (i64)sums.squares;
    double2 mean = {sums.re / count, sums.im / count};

    sums = {};
    for (int n = threadIdx.x; n < length; n += blockDim.x) {
        double2 x = sample_at(in, start + n);
        if (is_finite(x)) sums = sums + about(x, mean);
    }
    sums = sum_over_threads(sums, shared);
    double2 rest = {sums.re / count, sums.im / count};  // what rounding left of a large mean

    for (int n = threadIdx.x; n < size; n += blockDim.x) {
        double2 x = {0, 0};
        if (n < length) {
            x = sample_at(in, start + n);
            if (!is_finite(x)) x = mean;
            if (PEARSON) x = {x.x - mean.x - rest.x, x.y - mean.y - rest.y};
        }
        rows[row * size + n] = x;
    }
    if (threadIdx.x == 0) {
        double spread = sqrt(fmax(sums.squares - sums.re * rest.x - sums.im * rest.y, 0.0));
        double level = PEARSON ? 0 : hypot(mean.x, mean.y);
        facts[row] = {spread, level, hypot(spread, level * sqrt((double)length)), 0, missing, 0};
    }
    if (missing) find_missing(in, start, size, step, next_missing + row * step);
}

// Pearson's weights, as window_spreads in blocks.py explains. One thread block takes a piece of
// `length` offsets, and each thread a run of them. `scaled` is for the screen.
KERNEL weigh(Excerpt in, const i64* starts, i64 length, i64 step, Sums* scratch, Facts* facts,
             double* weights, float* scaled) {
    __shared__ Sums ends[512], beginnings[512];
    int pieces = (step + length - 1) / length, first = blockIdx.x % pieces * length;
    i64 row = blockIdx.x / pieces, start = starts[row];
    int run = (length + blockDim.x - 1) / blockDim.x, cut = first + length;
    int low = min(first + (int)threadIdx.x * run, cut), high = min(low + run, cut);
    double2 origin = sample_at(in, start + cut - 1);

    // The window at n is the samples from n to the cut, and those from there to n + length.
    Sums end = {}, beginning = {};
    for (int n = high - 1; n >= low; n--) {
        end = end + about(sample_at(in, start + n), origin);
        if (n < step) scratch[row * step + n] = end;
        beginning = beginning + about(sample_at(in, start + n + length), origin);
    }
    ends[threadIdx.x] = end, beginnings[threadIdx.x] = beginning;
    __syncthreads();
    Sums others = {};
    for (int other = 0; other < blockDim.x; other++)
        if (other != threadIdx.x) others = others + (other < threadIdx.x ? beginnings : ends)[other];

    double spread = facts[row].spread, heaviest = 0;
    for (int n = low; n < min(high, (int)step); n++) {
        Sums sums = others + scratch[row * step + n];
        double energy = sums.squares - (sums.re * sums.re + sums.im * sums.im) / length;
        bool is_heard = energy > QUIET * QUIET * spread * spread && isfinite(energy);
        if (!is_heard && energy > 0 && isfinite(energy)) facts[row].has_quiet = 1;
        double weight = is_heard ? 1 / sqrt(energy) : 0;
        weights[row * step + n] = weight, scaled[row * step + n] = weight * spread;
        heaviest = fmax(heaviest, weight);
        others = others + about(sample_at(in, start + n + length), origin);
    }
    // The bits of doubles that are not negative compare as integers do.
    atomicMax((u64*)&facts[row].heaviest, (u64)__double_as_longlong(heaviest));
}
