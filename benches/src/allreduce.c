/* allreduce BYTES ITERATIONS CPU...: times MPI_Allreduce as `laneway perf allreduce` times its own. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "%s\n", what);
        exit(1);
    }
}

/* The seconds that the slowest rank takes. */
static double run(const float *input, float *output, int count, long iterations)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long iteration = 0; iteration < iterations; iteration++)
        MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 3 + size, "expected the bytes, the iterations, and a CPU for each rank");
    int count = (int)(atol(argv[1]) / (long)sizeof(float));
    long iterations = atol(argv[2]);

    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[3 + rank]), &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "cannot pin the rank");

    float *input = calloc((size_t)count, sizeof(float)), *output = calloc((size_t)count, sizeof(float));
    require(input && output, "out of memory");
    for (int at = 0; at < count; at++)
        input[at] = (float)(at % 251 + rank);

    run(input, output, count, 1);
    run(input, output, count, (iterations + 9) / 10);
    double seconds = run(input, output, count, iterations);
    for (int at = 0; at < count; at++)
        require(output[at] == (float)(at % 251 * size + size * (size - 1) / 2), "the sum is wrong");
    if (rank == 0)
        printf("microseconds %f\n", seconds / (double)iterations * 1e6);

    free(input);
    free(output);
    MPI_Finalize();
    return 0;
}
