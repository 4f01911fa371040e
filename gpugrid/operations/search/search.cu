// Finds hits in a chunk and writes them out in order.
//
// The candidates are cut into tiles, one for each warp. count_hits counts each tile's hits.
// write_hits then skips the empty tiles and writes the others' hits where the counts say.
//
// Macros: Key is the type of a hit. A search for values also defines VALUE_TYPE, VALUE_BYTES,
// SWAP_BYTES and CONDITION; without them, this searches for patterns.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffffu;

struct Chunk {
    const u8* data;  // aligned to 8 bytes, and allocated up to a multiple of 8
    u32 size;

    // The 8 bytes at any position. Those past the end are arbitrary.
    __device__ u64 word(u32 at) const {
        const u64* words = (const u64*)data + at / 8;
        u32 shift = at % 8 * 8;
        u64 low = words[0] >> shift;
        return shift && (at | 7) + 1 < size ? low | words[1] << (64 - shift) : low;
    }
};

#ifdef CONDITION

// CuPy compiles with -ftz=true, which would make small floats equal to zero. So floats are held
// as doubles and converted by instructions that keep subnormals. One operation in double, rounded
// to the narrow type, gives the same result as that operation in the narrow type.
__device__ inline double from_half(u16 bits) {
    double x;
    asm("cvt.f64.f16 %0, %1;" : "=d"(x) : "h"(bits));
    return x;
}
__device__ inline u16 to_half(double x) {
    u16 bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
    return bits;
}
__device__ inline double from_single(u32 bits) {
    double x;
    asm("cvt.f64.f32 %0, %1;" : "=d"(x) : "r"(bits));
    return x;
}
__device__ inline u32 to_single(double x) {
    u32 bits;
    asm("cvt.rn.f32.f64 %0, %1;" : "=r"(bits) : "d"(x));
    return bits;
}

template <int BITS>
struct Float {
    double x;
    __device__ explicit Float(double y)
        : x(BITS == 16 ? from_half(to_half(y)) : BITS == 32 ? from_single(to_single(y)) : y) {}
    __device__ operator double() const { return x; }
};

// NumPy's types and ufuncs, under NumPy's names.
namespace np {

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef u8 uint8;
typedef u16 uint16;
typedef u32 uint32;
typedef u64 uint64;
typedef Float<16> float16;
typedef Float<32> float32;
typedef Float<64> float64;
typedef bool bool_;

template <class T> __device__ T decode(u64 bits) { return T(bits); }
template <> __device__ inline float16 decode(u64 bits) { return float16(from_half(bits)); }
template <> __device__ inline float32 decode(u64 bits) { return float32(from_single(bits)); }
template <> __device__ inline float64 decode(u64 bits) { return float64(__longlong_as_double(bits)); }

#define ANY_TYPE template <class T> __device__
#define FLOATS template <int B> __device__ Float<B>

ANY_TYPE bool equal(T a, T b) { return a == b; }
ANY_TYPE bool not_equal(T a, T b) { return a != b; }
ANY_TYPE bool less(T a, T b) { return a < b; }
ANY_TYPE bool less_equal(T a, T b) { return a <= b; }
ANY_TYPE bool greater(T a, T b) { return a > b; }
ANY_TYPE bool greater_equal(T a, T b) { return a >= b; }
ANY_TYPE bool isnan(T a) { return a != a; }
ANY_TYPE bool isfinite(T a) { return fabs(double(a)) <= 1.7976931348623157e308; }
ANY_TYPE bool isinf(T a) { return a == a && !np::isfinite(a); }

// Integers wrap around, which C++ promises only for unsigned ones.
ANY_TYPE T add(T a, T b) { return T(u64(a) + u64(b)); }
ANY_TYPE T subtract(T a, T b) {
    // Hidden from the compiler, whose negation and abs() do not wrap at the lowest value.
    u64 difference;
    asm("sub.u64 %0, %1, %2;" : "=l"(difference) : "l"(u64(a)), "l"(u64(b)));
    return T(difference);
}
ANY_TYPE T multiply(T a, T b) { return T(u64(a) * u64(b)); }
ANY_TYPE T negative(T a) { return subtract(T(0), a); }
ANY_TYPE bool is_negative(T a) { return T(-1) < T(1) && int64(a) < 0; }
ANY_TYPE T absolute(T a) { return is_negative(a) ? negative(a) : a; }
ANY_TYPE T bitwise_and(T a, T b) { return a & b; }
ANY_TYPE T bitwise_or(T a, T b) { return a | b; }
ANY_TYPE T bitwise_xor(T a, T b) { return a ^ b; }
ANY_TYPE T invert(T a) { return ~a; }
__device__ inline bool invert(bool a) { return !a; }
ANY_TYPE T left_shift(T a, T b) { return u64(b) < 8 * sizeof(T) ? T(u64(a) << b) : T(0); }
ANY_TYPE T right_shift(T a, T b) { return u64(b) < 8 * sizeof(T) ? a >> b : -T(is_negative(a)); }
ANY_TYPE T remainder(T a, T b) {
    if (b == 0 || (is_negative(b) && b == T(-1))) return 0;
    T rest = a % b;
    return rest && is_negative(rest) != is_negative(b) ? rest + b : rest;
}
ANY_TYPE T floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (is_negative(b) && b == T(-1)) return negative(a);
    return a / b - T(a % b && is_negative(a) != is_negative(b));
}

// The intrinsics keep the compiler from fusing a product into a sum.
FLOATS add(Float<B> a, Float<B> b) { return Float<B>(__dadd_rn(a, b)); }
FLOATS subtract(Float<B> a, Float<B> b) { return Float<B>(__dadd_rn(a, -b)); }
FLOATS multiply(Float<B> a, Float<B> b) { return Float<B>(__dmul_rn(a, b)); }
FLOATS divide(Float<B> a, Float<B> b) { return Float<B>(a / b); }
FLOATS negative(Float<B> a) { return Float<B>(-a); }
FLOATS absolute(Float<B> a) { return Float<B>(fabs(a.x)); }
FLOATS remainder(Float<B> a, Float<B> b) {
    double rest = fmod(a.x, b.x);
    return Float<B>(rest == 0 ? copysign(0.0, b.x) : (rest < 0) != (b < 0) ? rest + b : rest);
}
FLOATS floor_divide(Float<B> a, Float<B> b) {
    if (b == 0) return divide(a, b);
    typedef Float<B == 16 ? 32 : B> Step;  // NumPy takes these steps in single precision at least
    double rest = fmod(a.x, b.x);
    double quotient = Step(Step(a - rest) / b);
    if (rest != 0 && (rest < 0) != (b < 0)) quotient = Step(quotient - 1);
    if (quotient == 0) return Float<B>(copysign(0.0, a / b));
    return Float<B>(floor(quotient) + (quotient - floor(quotient) > 0.5));
}

}  // namespace np

// `query` holds the condition's constants.
template <class Emit>
__device__ void each_hit(Chunk chunk, u32 at, const u64* query, Emit emit) {
    u64 word = chunk.word(at), bits = 0;
    for (int i = 0; i < VALUE_BYTES; i++)
        bits |= (word >> 8 * i & 0xff) << 8 * (SWAP_BYTES ? VALUE_BYTES - 1 - i : i);
    const VALUE_TYPE v = np::decode<VALUE_TYPE>(bits);
    (void)v;  // a condition may be constant
    if (CONDITION) emit(0);
}

#else

// A pattern's key is its bytes up to the first wildcard. The entries are sorted by key, so every
// key that starts the text also starts the last key that is not above the text.
struct Entry {
    u32 start, length, key_length;
    int prefix;  // the nearest earlier entry whose key starts this one's, or -1
    u32 number;
};

// Followed by the filter, the entries, the patterns' values and their masks.
struct Table {
    u32 entries, pattern_bytes;
    u32 key_mask;      // hides the case bit, if any pattern ignores case
    u32 head_lengths;  // bit n is set if some key is in the filter by its first n bytes
    u32 filter_log2;   // of its size in bits
};

__device__ inline bool passes_filter(const Table& table, const u32* filter, u64 word) {
    if (table.head_lengths & 1) return true;
    word &= table.key_mask * 0x0101010101010101ull;
    bool passes = false;
    for (u32 n = 1; n <= 8; n *= 2) {
        if (!(table.head_lengths >> n & 1)) continue;
        u64 head = word & ~0ull >> (64 - 8 * n);
        u32 bit = (head + n) * 0x9e3779b97f4a7c15ull >> (64 - table.filter_log2);
        passes |= filter[bit / 32] >> bit % 32 & 1;
    }
    return passes;
}

template <class Emit>
__device__ void each_hit(Chunk chunk, u32 at, const u64* query, Emit emit) {
    const Table table = *(const Table*)query;
    const u32* filter = (const u32*)((const Table*)query + 1);
    if (!passes_filter(table, filter, chunk.word(at))) return;
    const Entry* entries = (const Entry*)(filter + (1u << table.filter_log2) / 32);
    const u8* values = (const u8*)(entries + table.entries);
    const u8* masks = values + table.pattern_bytes;
    const u8* text = chunk.data + at;
    const u32 left = chunk.size - at;

    int last = -1;
    for (int above = table.entries; above - last > 1;) {
        int middle = (last + above) / 2, order = 0;
        const u8* key = values + entries[middle].start;
        for (u32 i = 0, length = entries[middle].key_length; !order && i < length; i++)
            order = i < left ? int(key[i] & table.key_mask) - int(text[i] & table.key_mask) : 1;
        if (order > 0) above = middle;
        else last = middle;
    }
    for (; last >= 0; last = entries[last].prefix) {
        const Entry entry = entries[last];
        bool same = entry.length <= left;
        for (u32 i = 0; same && i < entry.length; i++)
            same = (text[i] & masks[entry.start + i]) == values[entry.start + i];
        if (same) emit(entry.number);
    }
}

#endif

// The candidates are those in `listed`, or if that is null, first + i * step.
#define SEARCH_PARAMETERS                                                                  \
    const u8* __restrict__ data, u32 size, const u32* __restrict__ listed, u32 first, u32 step, \
        u32 candidates, u32 tile_size, const u64* __restrict__ query

__device__ inline u32 my_tile() { return (blockIdx.x * blockDim.x + threadIdx.x) / WARP; }

__device__ inline u64 warp_sum(u64 x) {
    for (u32 distance = 1; distance < WARP; distance *= 2)
        x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}

extern "C" __global__ void count_hits(SEARCH_PARAMETERS, u32* counts) {
    const u32 tile = my_tile(), lane = threadIdx.x % WARP;
    const u32 stop = min((tile + 1) * tile_size, candidates);
    u32 count = 0;
    for (u32 i = tile * tile_size + lane; i < stop; i += WARP)
        each_hit({data, size}, listed ? listed[i] : first + i * step, query, [&](u32) { count++; });
    count = warp_sum(count);
    if (lane == 0) counts[tile] = count;
}

// Writes the number of hits, then the first `room`. Those at one position come in any order.
extern "C" __global__ void write_hits(SEARCH_PARAMETERS, const u32* counts, u64* result, u32 room) {
    const u32 tile = my_tile(), lane = threadIdx.x % WARP;
    const bool is_last = (tile + 1) * WARP == gridDim.x * blockDim.x;
    if (counts[tile] == 0 && !is_last) return;
    u64 written = 0;
    for (u32 earlier = lane; earlier < tile; earlier += WARP) written += counts[earlier];
    written = warp_sum(written);
    if (is_last && lane == 0) *result = written + counts[tile];

    Key* hits = (Key*)(result + 1);
    const u32 stop = min((tile + 1) * tile_size, candidates);
    for (u32 row = tile * tile_size; row < stop && written < room; row += WARP) {
        const u32 i = row + lane;
        u32 at = 0, mine = 0;
        if (i < stop) {
            at = listed ? listed[i] : first + i * step;
            each_hit({data, size}, at, query, [&](u32) { mine++; });
        }
        u32 through_mine = mine;
        for (u32 distance = 1; distance < WARP; distance *= 2) {
            u32 below = __shfl_up_sync(WHOLE_WARP, through_mine, distance);
            if (lane >= distance) through_mine += below;
        }
        u64 slot = written + through_mine - mine;
        written += __shfl_sync(WHOLE_WARP, through_mine, WARP - 1);
        if (mine && sizeof(Key) == 4 && slot < room) hits[slot] = at;
        if (mine && sizeof(Key) == 8)
            each_hit({data, size}, at, query, [&](u32 number) {
                if (slot < room) hits[slot++] = u64(at) << 32 | number;
            });
    }
}
