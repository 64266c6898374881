/* Allreduce, reduce-scatter and one-sided calls on any number of ranks, with every result checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 1 << 16 };

static int rank, ranks;

static void check(int is_right, const char *what) {
    if (!is_right) {
        fprintf(stderr, "rank %d: %s is wrong\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* The sum over the ranks of their values at this index. */
static long sum_at(long index) { return ranks * index + ranks * (ranks - 1) / 2; }

static void reduce(const long *values, long *sums, int count) {
    MPI_Allreduce(values, sums, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int at = 0; at < count; at++)
        check(sums[at] == sum_at(at), "the allreduce");
    MPI_Reduce_scatter_block(values, sums, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int at = 0; at < count; at++)
        check(sums[at] == sum_at((long)rank * count + at), "the reduce-scatter");
}

static void accumulate(const long *values) {
    long *sums;
    MPI_Win window;
    MPI_Win_allocate(MOST * sizeof *sums, sizeof *sums, MPI_INFO_NULL, MPI_COMM_WORLD, &sums, &window);
    for (int at = 0; at < MOST; at++)
        sums[at] = 0;
    MPI_Win_fence(0, window);
    for (int target = 0; target < ranks; target++)
        MPI_Accumulate(values, MOST, MPI_LONG, target, 0, MOST, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    for (int at = 0; at < MOST; at++)
        check(sums[at] == sum_at(at), "the accumulate");
    MPI_Win_free(&window);
}

/* With any argument, it leaves out the one-sided calls. */
int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long *values = calloc((size_t)ranks + 1, MOST * sizeof *values);
    if (!values)
        return 1;
    for (long at = 0; at < (long)ranks * MOST; at++)
        values[at] = at + rank;
    for (int count = 1; count <= MOST; count *= 16)
        reduce(values, values + (size_t)ranks * MOST, count);
    if (argc == 1)
        accumulate(values);
    free(values);
    printf("rank %d is right\n", rank);
    return MPI_Finalize();
}
