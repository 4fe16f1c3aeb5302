// Takes a table of tensors through their programs' sweeps, on several threads. It knows nothing of what a sweep does.
#include <fenv.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "sweep.h"

enum {
    CHUNK = 1 << 14,    // elements that a thread takes at a time. Sums go chunk by chunk, whatever the threads are
    WAVE = 1 << 19,     // elements that go through all sweeps together, so that later sweeps find them cached
    STAGED = 1 << 13,   // elements, over all columns, that a thread has room to copy
    MOST_AXES = 64,
};

// A column that does not lie in the order of its elements has a list of these, from the fastest, that ends in zeros.
typedef struct {
    int64_t size, stride;
} Axis;

// Each array has an entry for each tensor. `table.py` has the same fields.
typedef struct {
    int64_t tensors;
    const int64_t *numels, *first_indices;
    char *const *addresses;          // column after column
    const Axis *const *axes;         // the same, or NULL if no column has any
    const Program *const *programs;  // NULL for a tensor that sits out
    const double *const *numbers;
    double *sums;
    int64_t sums_per_tensor;
} Table;

// One sweep over some tensors.
typedef struct {
    const Table *table;
    int sweep;
    int64_t first_tensor, end_tensor;
    const int64_t *first_chunks;  // of each tensor, and then their number
    double *partial_sums;         // for each chunk
    _Atomic int64_t next_chunk;
    fenv_t environment;
} Job;

typedef int ParallelFor(int64_t begin, int64_t end, int64_t grain, void (*work)(int64_t, int64_t, void *), void *job);

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static const Sweep *sweep_of(const Job *job, int64_t tensor) {
    const Program *program = job->table->programs[tensor];
    return program && job->sweep < program->sweep_count ? &program->sweeps[job->sweep] : NULL;
}

static inline __attribute__((always_inline)) void copy_along_axes(
    char *staged, char *column, const Axis *axes, int64_t first, int64_t count, int itemsize, bool is_return
) {
    int64_t position[MOST_AXES], stride = axes[0].stride * itemsize;
    for (int axis = 0; axes[axis].size; first /= axes[axis++].size) {
        position[axis] = first % axes[axis].size;
        column += position[axis] * axes[axis].stride * itemsize;
    }
    while (count) {
        int64_t run = least(count, axes[0].size - position[0]);
        for (int64_t i = 0; i < run; i++, staged += itemsize, column += stride) {
            is_return ? memcpy(column, staged, itemsize) : memcpy(staged, column, itemsize);
        }
        count -= run, position[0] += run;
        for (int axis = 0; position[axis] == axes[axis].size && axes[axis + 1].size; axis++) {
            column += (axes[axis + 1].stride - axes[axis].size * axes[axis].stride) * itemsize;
            position[axis] = 0, position[axis + 1]++;
        }
    }
}

// Copies some elements of a column to where they lie in order, or returns them from there.
static inline __attribute__((always_inline)) void copy(
    char *staged, char *column, const Axis *axes, Use use, int64_t first, int64_t count, bool is_return
) {
    first /= use.elements, count /= use.elements;
    if (!axes) {
        column += first * use.itemsize;
        memcpy(is_return ? column : staged, is_return ? staged : column, count * use.itemsize);
    } else if (use.itemsize == 2) {  // each call is compiled for its own size
        copy_along_axes(staged, column, axes, first, count, 2, is_return);
    } else if (use.itemsize == 4) {
        copy_along_axes(staged, column, axes, first, count, 4, is_return);
    } else {
        copy_along_axes(staged, column, axes, first, count, use.itemsize, is_return);
    }
}

// A column is used where it lies, unless it is out of order or the piece ends within a tile.
static void run_piece(
    const Table *table, const Sweep *sweep, int64_t tensor, int64_t first, int64_t count, double *lanes
) {
    void *columns[sweep->column_count];
    int64_t room = (count + TILE - 1) / TILE * TILE;
    bool is_short = count < room, is_staged[sweep->column_count];
    _Alignas(64) int64_t stage[table->axes || is_short ? sweep->column_count * room : 1], *spare = stage;
    for (int64_t column = 0, entry = tensor; column < sweep->column_count; column++, entry += table->tensors) {
        Use use = sweep->uses[column];
        char *address = table->addresses[entry];
        const Axis *axes = table->axes ? table->axes[entry] : NULL;
        is_staged[column] = use.itemsize && address && (axes || is_short);
        if (is_staged[column]) {
            columns[column] = is_short ? memset(spare, 0, room * use.itemsize) : spare;
            copy(columns[column], address, axes, use, first, count, false);
            spare += room;
        } else {
            columns[column] = use.itemsize && address ? address + first / use.elements * use.itemsize : address;
        }
    }
    double *sums = table->sums + tensor * table->sums_per_tensor;
    sweep->run(&(Piece){columns, count, table->first_indices[tensor] + first, table->numbers[tensor], sums, lanes});
    for (int64_t column = 0, entry = tensor; column < sweep->column_count; column++, entry += table->tensors) {
        if (is_staged[column] && sweep->uses[column].is_written) {
            const Axis *axes = table->axes ? table->axes[entry] : NULL;
            copy(columns[column], table->addresses[entry], axes, sweep->uses[column], first, count, true);
        }
    }
}

static void run_chunk(const Job *job, const Sweep *sweep, int64_t tensor, int64_t chunk) {
    const Table *table = job->table;
    int64_t first = (chunk - job->first_chunks[tensor]) * CHUNK, end = least(first + CHUNK, table->numels[tensor]);
    int64_t longest = table->axes ? (STAGED / sweep->column_count / TILE + 1) * TILE : CHUNK;
    _Alignas(64) double lanes[sweep->sum_count + 1][LANES];
    memset(lanes, 0, sizeof lanes);
    for (int64_t count; first < end; first += count) {
        count = least(end - first, longest);
        count -= count > TILE ? count % TILE : 0;
        run_piece(table, sweep, tensor, first, count, lanes[0]);
    }
    for (int sum = 0; sum < sweep->sum_count; sum++) {
        double total = 0;
        for (int lane = 0; lane < LANES; lane++) total += lanes[sum][lane];
        job->partial_sums[chunk * table->sums_per_tensor + sum] = total;
    }
}

static void work(int64_t begin, int64_t end, void *argument) {
    Job *job = argument;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&job->environment);  // `torch.set_flush_denormal` holds only for the thread that called it
    int64_t tensor = job->first_tensor, chunk;
    while ((chunk = job->next_chunk++) < job->first_chunks[job->end_tensor]) {
        while (chunk >= job->first_chunks[tensor + 1]) tensor++;
        const Sweep *sweep = sweep_of(job, tensor);
        if (sweep) run_chunk(job, sweep, tensor, chunk);
    }
    fesetenv(&own);
}

static void finish(const Job *job, int64_t tensor) {
    const Table *table = job->table;
    const Sweep *sweep = sweep_of(job, tensor);
    if (!sweep) return;
    double *sums = table->sums + tensor * table->sums_per_tensor;
    for (int64_t chunk = job->first_chunks[tensor]; chunk < job->first_chunks[tensor + 1]; chunk++) {
        for (int sum = 0; sum < sweep->sum_count; sum++) {
            sums[sweep->first_sum + sum] += job->partial_sums[chunk * table->sums_per_tensor + sum];
        }
    }
    if (sweep->finish) {
        void *columns[sweep->column_count];
        for (int64_t column = 0; column < sweep->column_count; column++) {
            columns[column] = table->addresses[column * table->tensors + tensor];
        }
        sweep->finish(&(Piece){.columns = columns, .numbers = table->numbers[tensor], .sums = sums});
    }
}

// Runs the sweeps from `first_sweep` up to `end_sweep`. Returns false, before any write, if there is no memory.
bool run(const Table *table, int first_sweep, int end_sweep, ParallelFor *parallel_for, int threads) {
    int64_t *first_chunks = calloc(table->tensors + 1, sizeof *first_chunks);
    if (!first_chunks) return false;
    for (int64_t tensor = 0; tensor < table->tensors; tensor++) {
        int64_t numel = table->programs[tensor] ? table->numels[tensor] : 0;
        first_chunks[tensor + 1] = first_chunks[tensor] + (numel + CHUNK - 1) / CHUNK;
    }
    double *partial_sums = malloc((first_chunks[table->tensors] * table->sums_per_tensor + 1) * sizeof *partial_sums);
    Job job = {.table = table, .first_chunks = first_chunks, .partial_sums = partial_sums};
    fegetenv(&job.environment);

    while (partial_sums && job.end_tensor < table->tensors) {
        int64_t elements = 0;
        for (job.first_tensor = job.end_tensor; job.end_tensor < table->tensors; job.end_tensor++) {
            if (elements >= WAVE && end_sweep - first_sweep > 1) break;
            elements += table->programs[job.end_tensor] ? table->numels[job.end_tensor] : 0;
        }
        for (job.sweep = first_sweep; job.sweep < end_sweep; job.sweep++) {
            job.next_chunk = first_chunks[job.first_tensor];
            if (threads > 1 && elements > 2 * CHUNK) parallel_for(0, threads, 1, work, &job);
            work(0, 1, &job);  // whatever is left
            for (int64_t tensor = job.first_tensor; tensor < job.end_tensor; tensor++) finish(&job, tensor);
        }
    }
    bool has_run = partial_sums != NULL;
    free(first_chunks);
    free(partial_sums);
    return has_run;
}
