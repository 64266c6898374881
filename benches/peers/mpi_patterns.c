/* The traffic of MPI applications. Prints the microseconds that a step takes at the slowest rank.
 *   mpi_patterns                                every row, for 150 ms each, on the CPUs that the launcher gives
 *   mpi_patterns STEP BYTES ITERATIONS CPU...   one row, with a CPU for each rank */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { NEIGHBOURS = 6, LONGEST = 1 << 20, WORLD_TAG = 9 };

static int rank, size;
static char *out, *in;
static long halos;

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "%s\n", what);
        exit(1);
    }
}

/* Writes what it sends, and reads every line that it receives. */
static void halo(int bytes)
{
    static const int distances[NEIGHBOURS] = {1, -1, 2, -2, 4, -4};
    MPI_Request requests[2 * NEIGHBOURS];
    size_t whole = (size_t)NEIGHBOURS * (size_t)bytes;
    char mark = (char)++halos, wrong = 0;
    for (int at = 0; at < NEIGHBOURS; at++)
        MPI_Irecv(in + (size_t)at * (size_t)bytes, bytes, MPI_BYTE, (rank - distances[at] + 4 * size) % size, at,
                  MPI_COMM_WORLD, &requests[at]);
    memset(out, mark, whole);
    for (int at = 0; at < NEIGHBOURS; at++)
        MPI_Isend(out + (size_t)at * (size_t)bytes, bytes, MPI_BYTE, (rank + distances[at] + 4 * size) % size, at,
                  MPI_COMM_WORLD, &requests[NEIGHBOURS + at]);
    MPI_Waitall(2 * NEIGHBOURS, requests, MPI_STATUSES_IGNORE);
    for (size_t at = 0; at < whole; at += 64)
        wrong |= in[at] ^ mark;
    require(!wrong, "a halo has arrived with wrong bytes");
}

static void allreduce(int bytes)
{
    MPI_Allreduce(out, in, bytes / (int)sizeof(long), MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
}

static void alltoall(int bytes)
{
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

static void bcast(int bytes)
{
    MPI_Bcast(out, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
}

/* All send to the first rank, which takes them as they come. A barrier keeps the senders from running ahead. */
static void incast(int bytes)
{
    if (rank > 0)
        MPI_Send(out, bytes, MPI_BYTE, 0, WORLD_TAG, MPI_COMM_WORLD);
    for (int left = size - 1; rank == 0 && left > 0; left--)
        MPI_Recv(in, bytes, MPI_BYTE, MPI_ANY_SOURCE, WORLD_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

static const struct row {
    const char *name;
    void (*step)(int bytes);
    int bytes;
} rows[] = {
    {"halo", halo, 64},
    {"halo", halo, 2 << 10},
    {"halo", halo, 16 << 10},
    {"halo", halo, 128 << 10},
    {"halo", halo, 1 << 20},
    {"allreduce", allreduce, 8},
    {"allreduce", allreduce, 64 << 10},
    {"alltoall", alltoall, 64},
    {"alltoall", alltoall, 4 << 10},
    {"alltoall", alltoall, 256 << 10},
    {"bcast", bcast, 1 << 20},
    {"incast", incast, 512},
};

/* The seconds that a step takes at the slowest rank. Every rank gets the same answer. */
static double run(struct row row, long steps)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (long step = 0; step < steps; step++)
        row.step(row.bytes);
    double seconds = (MPI_Wtime() - began) / (double)steps;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static void run_all(void)
{
    for (size_t at = 0; at < COUNT(rows); at++) {
        run(rows[at], 20);
        double seconds = run(rows[at], 10 + (long)(0.15 / run(rows[at], 20)));
        if (rank == 0)
            printf("%s/%d %.2f\n", rows[at].name, rows[at].bytes, seconds * 1e6);
    }
}

static void run_one(const char *name, int bytes, long steps)
{
    struct row row = {name, NULL, bytes};
    for (size_t at = 0; at < COUNT(rows); at++)
        if (strcmp(rows[at].name, name) == 0)
            row.step = rows[at].step;
    require(row.step && bytes > 0 && bytes <= LONGEST && steps > 0, "there is no such row");
    run(row, 20 + steps / 10);
    double seconds = run(row, steps);
    if (rank == 0)
        printf("microseconds %f\n", seconds * 1e6);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 1 || argc == 4 + size, "expected a step, its bytes, the iterations, and a CPU for each rank");
    if (argc > 1) {
        cpu_set_t cpus;
        CPU_ZERO(&cpus);
        CPU_SET(atoi(argv[4 + rank]), &cpus);
        require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "cannot pin the rank");
    }
    size_t room = (size_t)(size + NEIGHBOURS) * LONGEST;
    out = malloc(room);
    in = malloc(room);
    require(out && in, "out of memory");
    memset(out, 1, room);
    memset(in, 1, room);
    if (argc > 1)
        run_one(argv[1], atoi(argv[2]), atol(argv[3]));
    else
        run_all();
    free(out);
    free(in);
    return MPI_Finalize();
}
