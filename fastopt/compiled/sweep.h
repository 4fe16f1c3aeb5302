// What `runner.c` asks of a sweep. The compiler is given BLOCK, the elements that share a scale in 8 bits.
#include <stdbool.h>
#include <stdint.h>

enum {
    TILE = 128,  // elements that a sweep takes through all its loops before it starts on the next
    LANES = 8,   // each sum is kept in this many parts, so that its order is the same for vectors of any width
};

// Tells the compiler that the elements do not depend on each other.
#define FOR_EACH(i, count) _Pragma("omp simd") for (int i = 0; i < (count); i++)

// Asks for a column's memory a few tiles early, so that it arrives while loops that load nothing are running.
#define PREFETCH(tile)                                                                    \
    _Pragma("GCC unroll 16") for (int line = 0; line < TILE * sizeof *(tile); line += 64) \
        __builtin_prefetch((const char *)((tile) + 4 * TILE) + line)

// Consecutive elements of one tensor. Its columns have room for whole tiles, and are zero beyond `count`.
typedef struct {
    void *const *columns;
    int64_t count;
    int64_t first;          // the first element's index in the whole tensor
    const double *numbers;  // the tensor's settings
    const double *sums;     // the tensor's sums from earlier sweeps
    double *lanes;          // for each of this sweep's sums
} Piece;

// How a sweep uses a column. One that it does not use, or that has one value for the tensor, is all zeros.
typedef struct {
    int itemsize;
    int elements;  // that one entry is for
    bool is_written;
} Use;

typedef struct {
    void (*run)(const Piece *);
    void (*finish)(const Piece *);  // if any: writes the tensor's scalars, when no piece needs the old ones any more
    const Use *uses;
    int column_count, first_sum, sum_count;
} Sweep;

// Each library defines one, named `program`.
typedef struct {
    const Sweep *sweeps;
    int sweep_count;
} Program;
