/* MPI's collectives in the forms that libucc must get right. Each rank says that it is right, or aborts. */
#include <complex.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ranks.h"

struct team {
    MPI_Comm comm;
    int rank, size;
};

static struct team team_of(MPI_Comm comm)
{
    struct team team = {comm, 0, 0};
    MPI_Comm_rank(comm, &team.rank);
    MPI_Comm_size(comm, &team.size);
    return team;
}

static int total(int size, int at)
{
    int sum = 0;
    EACH(rank, size) sum += value(rank, at);
    return sum;
}

/* Runs a collective's blocking form, or its other one. */
#define RUN(Name, Iname, ...)                      \
    do {                                           \
        MPI_Request request;                       \
        if (blocks) {                              \
            Name(__VA_ARGS__);                     \
        } else {                                   \
            Iname(__VA_ARGS__, &request);          \
            MPI_Wait(&request, MPI_STATUS_IGNORE); \
        }                                          \
    } while (0)

static void every_kind(struct team team, int count, int in_place, int blocks)
{
    int rank = team.rank, size = team.size, root = (count + in_place) % size, all = count * size;
    int *in = calloc(all + 1, sizeof(int)), *out = calloc(2 * all + 1, sizeof(int));
    int counts[size], places[size];
    const void *from = in_place ? MPI_IN_PLACE : in, *from_root = rank == root ? from : in;
    REQUIRE(in && out);
    EACH(at, all) in[at] = out[at] = value(rank, at);

    RUN(MPI_Allreduce, MPI_Iallreduce, from, out, count, MPI_INT, MPI_SUM, team.comm);
    EACH(at, count) REQUIRE(out[at] == total(size, at));
    memcpy(out, in, all * sizeof(int));
    RUN(MPI_Reduce, MPI_Ireduce, from_root, rank == root ? out : NULL, count, MPI_INT, MPI_SUM, root, team.comm);
    EACH(at, count) REQUIRE(rank != root || out[at] == total(size, at));
    RUN(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, in, out, count, MPI_INT, MPI_SUM, team.comm);
    EACH(at, count) REQUIRE(out[at] == total(size, rank * count + at));
    EACH(at, size) counts[at] = at % 2 ? count : count / 2;
    RUN(MPI_Reduce_scatter, MPI_Ireduce_scatter, in, out, counts, MPI_INT, MPI_SUM, team.comm);
    EACH(at, counts[rank]) REQUIRE(out[at] == total(size, rank / 2 * count + (rank + 1) / 2 * (count / 2) + at));

    memcpy(out, in, all * sizeof(int));
    RUN(MPI_Alltoall, MPI_Ialltoall, from, count, MPI_INT, out, count, MPI_INT, team.comm);
    EACH(at, all) REQUIRE(out[at] == value(at / count, rank * count + at % count));
    memcpy(out, in, count * sizeof(int));
    RUN(MPI_Bcast, MPI_Ibcast, out, count, MPI_INT, root, team.comm);
    EACH(at, count) REQUIRE(out[at] == value(root, at));
    memcpy(out + rank * count, in, count * sizeof(int));
    RUN(MPI_Allgather, MPI_Iallgather, from, count, MPI_INT, out, count, MPI_INT, team.comm);
    EACH(at, all) REQUIRE(out[at] == value(at / count, at % count));
    EACH(at, all) out[at] = at / count == rank ? in[at % count] : 0;
    RUN(MPI_Gather, MPI_Igather, from_root, count, MPI_INT, out, count, MPI_INT, root, team.comm);
    EACH(at, all) REQUIRE(rank != root || out[at] == value(at / count, at % count));
    int stays = in_place && rank == root;
    RUN(MPI_Scatter, MPI_Iscatter, in, count, MPI_INT, stays ? MPI_IN_PLACE : out, count, MPI_INT, root, team.comm);
    EACH(at, count) REQUIRE(stays || out[at] == value(root, rank * count + at));

    /* Backwards, and with gaps that must stay as they are. */
    EACH(at, size) places[at] = (size - 1 - at) * 2 * count;
    EACH(at, 2 * all) out[at] = -1;
    memcpy(out + places[rank], in, counts[rank] * sizeof(int));
    RUN(MPI_Allgatherv, MPI_Iallgatherv, from, counts[rank], MPI_INT, out, counts, places, MPI_INT, team.comm);
    EACH(peer, size) EACH(at, 2 * count) REQUIRE(out[places[peer] + at] == (at < counts[peer] ? value(peer, at) : -1));

    /* Each pair swaps as many numbers as the lesser of the two would give. */
    int starts[size];
    EACH(at, size) counts[at] = at % 2 && rank % 2 ? count : count / 2, starts[at] = at * count;
    EACH(at, 2 * all) out[at] = -1;
    EACH(peer, size) memcpy(out + places[peer], in + starts[peer], counts[peer] * sizeof(int));
    RUN(MPI_Alltoallv, MPI_Ialltoallv, from, counts, starts, MPI_INT, out, counts, places, MPI_INT, team.comm);
    EACH(peer, size) EACH(at, 2 * count)
        REQUIRE(out[places[peer] + at] == (at < counts[peer] ? value(peer, rank * count + at) : -1));
    RUN(MPI_Barrier, MPI_Ibarrier, team.comm);
    free(in);
    free(out);
}

static void every_reduction(struct team team)
{
    int size = team.size, own[] = {1 << team.rank, team.rank}, got[2], all = (1 << size) - 1;
    MPI_Allreduce(own, got, 2, MPI_INT, MPI_BXOR, team.comm);
    REQUIRE(got[0] == all);
    MPI_Allreduce(own, got, 2, MPI_INT, MPI_LAND, team.comm);
    REQUIRE(got[0] == 1 && got[1] == 0);
    MPI_Allreduce(own, got, 2, MPI_INT, MPI_LXOR, team.comm);
    REQUIRE(got[0] == size % 2 && got[1] == (size - 1) % 2);
    MPI_Allreduce(own, got, 1, MPI_2INT, MPI_MAXLOC, team.comm);
    REQUIRE(got[0] == 1 << (size - 1) && got[1] == size - 1);
    double complex one = 1 + I, sum, product, expected = 1;
    MPI_Allreduce(&one, &sum, 1, MPI_C_DOUBLE_COMPLEX, MPI_SUM, team.comm);
    MPI_Allreduce(&one, &product, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, team.comm);
    EACH(rank, size) expected *= one;
    REQUIRE(sum == size * one && product == expected);

    /* Only odd ranks' numbers are misaligned. */
    _Alignas(8) char bytes[2 * sizeof(double)];
    double half = 0.5;
    memcpy(bytes + team.rank % 2, &half, sizeof half);
    MPI_Allreduce(MPI_IN_PLACE, bytes + team.rank % 2, 1, MPI_DOUBLE, MPI_SUM, team.comm);
    memcpy(&half, bytes + team.rank % 2, sizeof half);
    REQUIRE(half == 0.5 * size);
}

/* The first rank starts more than a group holds, and frees the communicator, before the others start any. */
static void far_ahead(struct team world)
{
    enum { COUNT = 5000 };
    static int sums[COUNT];
    static MPI_Request requests[COUNT];
    MPI_Comm comm;
    MPI_Comm_dup(world.comm, &comm);
    if (world.rank > 0)
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, world.comm, MPI_STATUS_IGNORE);
    EACH(at, COUNT) {
        sums[at] = value(world.rank, at);
        MPI_Iallreduce(MPI_IN_PLACE, &sums[at], 1, MPI_INT, MPI_SUM, comm, &requests[at]);
    }
    MPI_Comm_free(&comm);
    for (int rank = 1; world.rank == 0 && rank < world.size; rank++)
        MPI_Send(NULL, 0, MPI_INT, rank, 0, world.comm);
    MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    EACH(at, COUNT) REQUIRE(sums[at] == total(world.size, at));
}

/* A rank in a collective must go on receiving, and duplicating must not disturb the order of the program's calls. */
static void beside_other_work(struct team world)
{
    static char message[1 << 20];
    MPI_Request request = MPI_REQUEST_NULL;
    if (world.rank == 0)
        MPI_Irecv(message, sizeof message, MPI_CHAR, 1, 0, world.comm, &request);
    if (world.rank == 1)
        MPI_Ssend(message, sizeof message, MPI_CHAR, 0, 0, world.comm);
    MPI_Barrier(world.comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EACH(round, 20) {
        MPI_Comm comm;
        MPI_Comm_idup(world.comm, &comm, &request);
        every_reduction(world);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
    }
}

/* The first rank starts a sum of `count` numbers, and the others of one. It then computes for some seconds. */
static void start_and_compute(struct team world, int count, unsigned seconds)
{
    int sums[] = {1, 1};
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, sums, world.rank == 0 ? count : 1, MPI_INT, MPI_SUM, world.comm, &request);
    if (world.rank == 0)
        sleep(seconds);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    REQUIRE(count > 1 || sums[0] == world.size);
}

/* A persistent sum is started again and again, with other collectives while it is under way. */
static void persistent(struct team world)
{
    int own = 0, sum;
    MPI_Request request;
    MPI_Allreduce_init(&own, &sum, 1, MPI_INT, MPI_SUM, world.comm, MPI_INFO_NULL, &request);
    EACH(round, 20) {
        own = value(world.rank, round);
        MPI_Start(&request);
        every_reduction(world);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        REQUIRE(sum == total(world.size, round));
    }
    MPI_Request_free(&request);
}

static void long_sums(struct team world)
{
    static int sums[1 << 20];
    EACH(round, 10) {
        EACH(at, 1 << 20) sums[at] = value(world.rank, at + round);
        MPI_Allreduce(MPI_IN_PLACE, sums, 1 << 20, MPI_INT, MPI_SUM, world.comm);
        EACH(at, 1 << 20) REQUIRE(sums[at] == total(world.size, at + round));
    }
}

/* The root is far ahead with short broadcasts before any other rank joins in, which MPI libraries allow. */
static void root_ahead(struct team world)
{
    if (world.rank > 0)
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, world.comm, MPI_STATUS_IGNORE);
    EACH(round, 50) {
        int number = world.rank == 0 ? round : -1;
        MPI_Bcast(&number, 1, MPI_INT, 0, world.comm);
        REQUIRE(number == round);
    }
    for (int rank = 1; world.rank == 0 && rank < world.size; rank++)
        MPI_Send(NULL, 0, MPI_INT, rank, 0, world.comm);
}

static void many_communicators(struct team world, int count)
{
    MPI_Comm *all = malloc(count * sizeof *all);
    REQUIRE(all);
    EACH(at, count) {
        if (at % 2)
            MPI_Comm_dup(world.comm, &all[at]);
        else
            MPI_Comm_split(world.comm, (world.rank + at / 2) % 3 > 0, at % 4 ? world.rank : -world.rank, &all[at]);
        struct team team = team_of(all[at]);
        /* The first few on each are left to Open MPI. */
        EACH(round, 5) {
            int sum = value(team.rank, at);
            MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, team.comm);
            REQUIRE(sum == total(team.size, at));
        }
        int ranks[team.size];
        MPI_Allgather(&team.rank, 1, MPI_INT, ranks, 1, MPI_INT, team.comm);
        EACH(rank, team.size) REQUIRE(ranks[rank] == rank);
        /* The next takes this one's number, and often its address. */
        if (at % 3 == 0)
            MPI_Comm_free(&all[at]);
    }
    EACH(at, count) if (at % 3) MPI_Comm_free(&all[at]);
    free(all);
}

/* The last rank and a process of another job, which has the first rank's number there. */
static void with_another_job(struct team world, char *program)
{
    MPI_Comm other, both;
    MPI_Comm_get_parent(&other);
    int is_child = other != MPI_COMM_NULL, sum = 1;
    if (!is_child && world.rank < world.size - 1)
        return;
    if (!is_child)
        MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(other, is_child, &both);
    MPI_Request request;
    EACH(round, 8) {
        MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, both, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    REQUIRE(sum == 1 << 8);
    MPI_Comm_free(&both);
    MPI_Comm_disconnect(&other);
}

static void *on_a_thread(void *comm)
{
    EACH(round, 8) every_kind(team_of(*(MPI_Comm *)comm), round * 1500, round % 2, round / 2 % 2);
    return NULL;
}

static void with_threads(struct team world)
{
    MPI_Comm comms[2];
    pthread_t threads[2];
    EACH(at, 2) MPI_Comm_dup(world.comm, &comms[at]);
    EACH(at, 2) REQUIRE(pthread_create(&threads[at], NULL, on_a_thread, &comms[at]) == 0);
    EACH(at, 2) pthread_join(threads[at], NULL);
}

int main(int argc, char **argv)
{
    const char *part = argc > 1 ? argv[1] : "";
    int provided, wanted = strcmp(part, "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    REQUIRE(provided == wanted);
    struct team world = team_of(MPI_COMM_WORLD);
    if (wanted == MPI_THREAD_MULTIPLE) {
        with_threads(world);
    } else if (!strcmp(part, "long")) {
        long_sums(world);
    } else if (!strcmp(part, "computing")) {
        start_and_compute(world, 1, 2);
    } else if (!strcmp(part, "mismatch")) {
        start_and_compute(world, 2, 0);
    } else if (!strcmp(part, "spawn")) {
        with_another_job(world, argv[0]);
    } else if (!strcmp(part, "communicators")) {
        many_communicators(world, 10000);
    } else {
        static const int counts[] = {1, 0, 3, 5000, 9001, 70001};
        EACH(at, 24) every_kind(world, counts[at % 6], at / 6 % 2, at / 12);
        every_reduction(world);
        far_ahead(world);
        beside_other_work(world);
        persistent(world);
        root_ahead(world);
    }
    MPI_Finalize();
    printf("rank %d is right\n", world.rank);
    return 0;
}
