// A merge's two sweeps, in float64. Its columns are the tasks' gradients, then `earlier` and `output`; any may be NULL.
// `merge.py` defines TASKS and PAIRS, and for GRAD and OUTPUT a type and its conversions.
#include "sweep.h"
#include "arithmetic.h"

enum { EARLIER = TASKS, OUTPUT_COLUMN, ENTRIES = PAIRS ? TASKS * (TASKS + 1) / 2 : TASKS };

static const Grad no_gradient[TILE];
static const Output nothing_earlier[TILE];

static inline const Grad *gradient(const Piece *piece, int task, int64_t at) {
    const Grad *column = piece->columns[task];
    if (!column) return no_gradient;
    PREFETCH(column + at);
    return column + at;
}

// The lower triangle of the Gram matrix, or only its diagonal.
static void statistics(const Piece *piece) {
    double *restrict lanes = piece->lanes;
    for (int64_t at = 0; at < piece->count; at += TILE) {
        _Alignas(64) double wide[TASKS][TILE];
        for (int task = 0; task < TASKS; task++) {
            const Grad *grad = gradient(piece, task, at);
            FOR_EACH(i, TILE) wide[task][i] = WIDEN_GRAD(grad[i]);
        }
        for (int left = 0, entry = 0; left < TASKS; left++) {
            for (int right = PAIRS ? 0 : left; right <= left; right++, entry++) {
                add_products(lanes + entry * LANES, wide[left], wide[right]);
            }
        }
    }
}

// output = earlier + the sum of each gradient times its weight, which are the tensor's numbers.
static void combine(const Piece *piece) {
    for (int64_t at = 0; at < piece->count; at += TILE) {
        const Output *earlier = piece->columns[EARLIER] ? (Output *)piece->columns[EARLIER] + at : nothing_earlier;
        Output *output = (Output *)piece->columns[OUTPUT_COLUMN] + at;
        _Alignas(64) double total[TILE] = {0};
        for (int task = 0; task < TASKS; task++) {
            const Grad *grad = gradient(piece, task, at);
            double weight = piece->numbers[task];
            FOR_EACH(i, TILE) total[i] += weight * WIDEN_GRAD(grad[i]);
        }
        FOR_EACH(i, TILE) output[i] = NARROW_OUTPUT((float)(total[i] + WIDEN_OUTPUT(earlier[i])));
    }
}

static const Use reading[TASKS + 2] = {[0 ... TASKS - 1] = {sizeof(Grad), 1}};
static const Use writing[] = {[0 ... TASKS - 1] = {sizeof(Grad), 1}, {sizeof(Output), 1}, {sizeof(Output), 1, true}};
static const Sweep sweeps[] = {{statistics, 0, reading, TASKS + 2, 0, ENTRIES}, {combine, 0, writing, TASKS + 2}};
const Program program = {sweeps, 2};
