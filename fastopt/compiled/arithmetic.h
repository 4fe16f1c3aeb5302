// The operations that C has no operator for. None has a branch, so that the loops around them become vector code.
#include <math.h>
#include <string.h>

#define SAME_BITS(name, To, From) \
    static inline To name(From from) { To to; memcpy(&to, &from, sizeof to); return to; }

SAME_BITS(bits_of_float, int32_t, float)
SAME_BITS(float_of_bits, float, int32_t)
SAME_BITS(bits_of_double, int64_t, double)
SAME_BITS(double_of_bits, double, int64_t)

// A truth is 0 or -1. With `?:`, gcc moves arithmetic into the branches, and then cannot always vectorise it.
static inline int32_t where_int32_t(int32_t truth, int32_t a, int32_t b) { return (truth & a) | (~truth & b); }
static inline int64_t where_int64_t(int32_t truth, int64_t a, int64_t b) { return (truth & a) | (~truth & b); }

static inline float where_float(int32_t truth, float a, float b) {
    return float_of_bits(where_int32_t(truth, bits_of_float(a), bits_of_float(b)));
}

static inline double where_double(int32_t truth, double a, double b) {
    return double_of_bits(where_int64_t(truth, bits_of_double(a), bits_of_double(b)));
}

// Python's remainder, which has the sign of the divisor.
static inline double modulo(double a, double b) {
    double rest = fmod(a, b);
    return where_double(-((rest != 0) & ((rest < 0) != (b < 0))), rest + b, rest);
}

// A 16-bit float is held as its bits, like an int16. Narrowing rounds to the nearest, and ties to even.

static inline float float_of_bfloat16(int32_t bits) { return float_of_bits(bits << 16); }

static inline int32_t bfloat16_of_float(float value) {
    int32_t bits = bits_of_float(value);
    return where_int32_t(-(value != value), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float float_of_float16(int32_t bits) {
    int32_t size = bits & 0x7FFF;
    int32_t normal = (size << 13) + where_int32_t(-(size >= 0x7C00), (255 - 31) << 23, (127 - 15) << 23);
    int32_t subnormal = bits_of_float((float)size * 0x1p-24f);
    return float_of_bits(where_int32_t(-(size < 0x400), subnormal, normal) | (bits & INT32_MIN));
}

static inline int32_t float16_of_float(float value) {
    int32_t bits = bits_of_float(value), size = bits & INT32_MAX;
    int32_t normal = (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    // Next to 0.5, float32's spacing is that of float16's subnormals, so the addition rounds.
    int32_t subnormal = bits_of_float(fabsf(value) + 0.5f) - bits_of_float(0.5f);
    int32_t finite = where_int32_t(-(size < (127 - 14) << 23), subnormal, normal);
    int32_t beyond = where_int32_t(-(value != value), 0x7E00, 0x7C00);
    return where_int32_t(-(size < (127 + 16) << 23), finite, beyond) | (bits >> 16 & -0x8000);
}

// These work on a whole tile.

static inline void largest(float *of_blocks, const float *values) {
    for (int block = 0; block < TILE / BLOCK; block++) {
        int32_t peak = 0;  // as integers, magnitudes keep their order, and NaN is the largest
        for (int i = 0; i < BLOCK; i++) {
            int32_t size = bits_of_float(values[block * BLOCK + i]) & INT32_MAX;
            peak = size > peak ? size : peak;
        }
        of_blocks[block] = float_of_bits(peak);
    }
}

static inline void spread(float *values, const float *of_blocks) {
    for (int block = 0; block < TILE / BLOCK; block++) {
        FOR_EACH(i, BLOCK) values[block * BLOCK + i] = of_blocks[block];
    }
}

static inline void add_products(double *restrict lanes, const double *left, const double *right) {
    FOR_EACH(lane, LANES) {
        double sum = 0;
#pragma GCC unroll 16
        for (int i = 0; i < TILE; i += LANES) sum += left[i + lane] * right[i + lane];
        lanes[lane] += sum;
    }
}

// In float64 a square is exact, and cannot overflow. Only the first `count` terms are the tensor's.
static inline void add_squares(double *lanes, const float *terms, int64_t count) {
    _Alignas(64) double wide[TILE];
    FOR_EACH(i, TILE) wide[i] = terms[i];
    for (int64_t i = count; i < TILE; i++) wide[i] = 0;
    add_products(lanes, wide, wide);
}
