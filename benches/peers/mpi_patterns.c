/* The traffic of MPI applications. Prints the microseconds that a step takes at the slowest rank.
 *   mpi_patterns                                every row, for 150 ms each, on the CPUs that the launcher gives
 *   mpi_patterns sweep                          every collective at several sizes, for 20 ms each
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

static void barrier(int bytes)
{
    (void)bytes;
    MPI_Barrier(MPI_COMM_WORLD);
}

static void iallreduce(int bytes)
{
    MPI_Request request;
    MPI_Iallreduce(out, in, bytes / (int)sizeof(long), MPI_LONG, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void reduce(int bytes)
{
    MPI_Reduce(out, in, bytes / (int)sizeof(long), MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
}

static void reduce_scatter(int bytes)
{
    MPI_Reduce_scatter_block(out, in, bytes / (int)sizeof(long), MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
}

static void allgather(int bytes)
{
    MPI_Allgather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

static void gather(int bytes)
{
    MPI_Gather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
}

static void scatter(int bytes)
{
    MPI_Scatter(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
}

/* The blocks are between half as long and as long, and change with every step. */
static void allgatherv(int bytes)
{
    static int steps;
    int counts[size], starts[size], step = steps++ % 100;
    for (int peer = 0; peer < size; peer++) {
        counts[peer] = bytes - (step + 1) * (peer + 1) % 101 * bytes / 200;
        starts[peer] = peer == 0 ? 0 : starts[peer - 1] + counts[peer - 1];
    }
    MPI_Allgatherv(out, counts[rank], MPI_BYTE, in, counts, starts, MPI_BYTE, MPI_COMM_WORLD);
}

/* Makes a duplicate and a half, and sums once on each. */
static void communicators(int bytes)
{
    MPI_Comm made[2];
    MPI_Comm_dup(MPI_COMM_WORLD, &made[0]);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &made[1]);
    for (int at = 0; at < 2; at++) {
        MPI_Allreduce(out, in, bytes / (int)sizeof(long), MPI_LONG, MPI_SUM, made[at]);
        MPI_Comm_free(&made[at]);
    }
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

/* One with no bytes is swept over the sizes. */
#define NAMED(step) #step, step
static const struct row collectives[] = {
    {NAMED(barrier), 8},   {NAMED(allreduce), 0}, {NAMED(iallreduce), 0}, {NAMED(reduce_scatter), 0},
    {NAMED(allgather), 0}, {NAMED(allgatherv), 0}, {NAMED(alltoall), 0},  {NAMED(bcast), 0},
    {NAMED(reduce), 0},    {NAMED(gather), 0},    {NAMED(scatter), 0},    {NAMED(communicators), 8},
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

static void run_for(struct row row, long trials, double limit)
{
    run(row, trials);
    double seconds = run(row, trials / 2 + (long)(limit / run(row, trials)));
    if (rank == 0)
        printf("%s/%d %.3f\n", row.name, row.bytes, seconds * 1e6);
}

static void sweep(void)
{
    static const int sizes[] = {8, 200, 3000, 12000, 40000, 200000, 1000000};
    for (size_t at = 0; at < COUNT(collectives); at++) {
        struct row row = collectives[at];
        for (size_t next = 0; next < (collectives[at].bytes ? 1 : COUNT(sizes)); next++) {
            row.bytes = sizes[next];
            run_for(row, row.bytes > 100000 ? 4 : 20, 0.02);
        }
    }
}

static void run_one(const char *name, int bytes, long steps)
{
    struct row row = {name, NULL, bytes};
    for (size_t at = 0; at < COUNT(rows) + COUNT(collectives); at++) {
        struct row known = at < COUNT(rows) ? rows[at] : collectives[at - COUNT(rows)];
        if (strcmp(known.name, name) == 0)
            row.step = known.step;
    }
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
    int is_sweep = argc == 2 && strcmp(argv[1], "sweep") == 0;
    require(argc == 1 || is_sweep || argc == 4 + size, "expected a step, its bytes, the iterations, and a CPU for each rank");
    if (argc > 2) {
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
    if (is_sweep)
        sweep();
    else if (argc > 1)
        run_one(argv[1], atoi(argv[2]), atol(argv[3]));
    for (size_t at = 0; argc == 1 && at < COUNT(rows); at++)
        run_for(rows[at], 20, 0.15);
    free(out);
    free(in);
    return MPI_Finalize();
}
