/* Collectives in which each rank describes the same numbers by another datatype. */
#include <stdlib.h>
#include <string.h>

#include "ranks.h"

enum { LONGEST = 20000, MOST_RANKS = 4, FORMS = 7, GAP = -1 };

/* A way to hold pairs of numbers. */
static const struct form {
    /* The numbers from one pair to the next, and where its two are. */
    int extent, first, second;
} forms[FORMS] = {{2, 0, 1}, {2, 0, 1}, {2, 0, 1}, {2, 0, 1}, {3, 0, 2}, {2, 1, 0}, {5, 1, 2}};

static int rank, size, in[5 * LONGEST * MOST_RANKS], out[5 * LONGEST * MOST_RANKS];
static struct form form;

static MPI_Datatype datatype_of(int which)
{
    MPI_Datatype made, inner;
    if (which < 2)
        return which == 0 ? MPI_INT : MPI_2INT;
    if (which == 2) {
        MPI_Type_contiguous(2, MPI_INT, &made);
    } else if (which == 3) {
        MPI_Type_contiguous(2, MPI_INT, &inner);
        MPI_Type_dup(inner, &made);
    } else {
        MPI_Type_create_indexed_block(2, 1, (int[]){form.first, form.second}, MPI_INT, &inner);
        MPI_Type_create_resized(inner, 0, form.extent * (MPI_Aint)sizeof(int), &made);
    }
    MPI_Type_commit(&made);
    return made;
}

static int place(int at)
{
    return at / 2 * form.extent + (at % 2 ? form.second : form.first);
}

static void clear(int count)
{
    EACH(at, size * count * form.extent / 2) out[at] = GAP;
}

/* The output has `length` numbers, which are each rank's from `first` on, in blocks of `count`. All else is as it was. */
static void check(int count, int length, int first_rank, int first)
{
    EACH(at, length) {
        REQUIRE(out[place(at)] == value(first_rank + at / count, first + at % count));
        out[place(at)] = GAP;
    }
    EACH(at, size * count * form.extent / 2) REQUIRE(out[at] == GAP);
}

static void every_kind(MPI_Datatype type, int count, int root)
{
    MPI_Comm world = MPI_COMM_WORLD;
    int elements = type == MPI_INT ? count : count / 2, all = size * count, counts[MOST_RANKS], starts[MOST_RANKS];
    EACH(at, size) counts[at] = elements, starts[at] = at * elements;
    EACH(at, all) in[place(at)] = value(rank, at);
    clear(count);

    MPI_Bcast(rank == root ? in : out, elements, type, root, world);
    check(count, rank == root ? 0 : count, root, 0);
    MPI_Allgather(in, elements, type, out, elements, type, world);
    check(count, all, 0, 0);
    MPI_Allgatherv(in, elements, type, out, counts, starts, type, world);
    check(count, all, 0, 0);
    MPI_Alltoall(in, elements, type, out, elements, type, world);
    check(count, all, 0, rank * count);
    MPI_Alltoallv(in, counts, starts, type, out, counts, starts, type, world);
    check(count, all, 0, rank * count);
    MPI_Gather(in, elements, type, out, elements, type, root, world);
    check(count, rank == root ? all : 0, 0, 0);
    MPI_Scatter(in, elements, type, out, elements, type, root, world);
    check(count, count, root, rank * count);

    EACH(at, all) out[place(at)] = value(rank, at);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, elements, type, world);
    check(count, all, 0, rank * count);
    EACH(at, count) out[place(rank * count + at)] = value(rank, at);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, elements, type, world);
    check(count, all, 0, 0);

    MPI_Request request;
    MPI_Ialltoall(in, elements, type, out, elements, type, world, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check(count, all, 0, rank * count);
}

/* Open MPI broadcasts the result by a datatype of its own making. The last rank is one side, and the rest the other. */
static void between_groups(void)
{
    MPI_Comm side, both;
    int is_last = rank == size - 1, others = is_last ? size - 1 : 1, counts[MOST_RANKS], starts[MOST_RANKS];
    MPI_Comm_split(MPI_COMM_WORLD, is_last, 0, &side);
    MPI_Intercomm_create(side, 0, MPI_COMM_WORLD, is_last ? 0 : size - 1, 0, &both);
    EACH(at, others) counts[at] = LONGEST, starts[at] = (at + 1) * LONGEST;
    EACH(at, LONGEST) in[at] = value(rank, at), out[at] = GAP;
    MPI_Allgatherv(in, LONGEST, MPI_INT, out, counts, starts, MPI_INT, both);
    EACH(at, LONGEST) REQUIRE(out[at] == GAP && out[LONGEST + at] == value(is_last ? 0 : size - 1, at));
}

/* Such a type is predefined, though it has no name. */
static void with_fortrans_reals(void)
{
    MPI_Datatype real, pair;
    double own[] = {rank, -rank}, all[2 * MOST_RANKS];
    MPI_Type_create_f90_real(15, 300, &real);
    MPI_Type_contiguous(2, real, &pair);
    MPI_Type_commit(&pair);
    MPI_Allgather(own, 1, pair, all, 1, pair, MPI_COMM_WORLD);
    EACH(at, size) REQUIRE(all[2 * at] == at && all[2 * at + 1] == -at);
}

static void add(void *from, void *into, int *count, MPI_Datatype *type)
{
    (void)type;
    EACH(at, *count) ((int *)into)[at] += ((int *)from)[at];
}

/* All but the rank that gets nothing work in place. */
static void sum_in_place(MPI_Op sum)
{
    int counts[MOST_RANKS], none[1];
    EACH(at, size) counts[at] = at > 0 ? LONGEST : 0;
    EACH(at, (size - 1) * LONGEST) in[at] = at;
    MPI_Reduce_scatter(rank ? MPI_IN_PLACE : in, rank ? in : none, counts, MPI_INT, sum, MPI_COMM_WORLD);
    EACH(at, counts[rank]) REQUIRE(in[at] == size * ((rank - 1) * LONGEST + at));
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    REQUIRE(size <= MOST_RANKS);
    EACH(round, FORMS) {
        form = forms[(round + 2 * rank) % FORMS];
        MPI_Datatype type = datatype_of((round + 2 * rank) % FORMS);
        every_kind(type, LONGEST, round % size);
        every_kind(type, 6, round % size);
    }
    with_fortrans_reals();
    sum_in_place(MPI_SUM);
    EACH(commutes, 2) {
        MPI_Op own;
        MPI_Op_create(add, commutes, &own);
        sum_in_place(own);
    }
    if (argc > 1)
        between_groups();
    MPI_Finalize();
    printf("rank %d is right\n", rank);
    return 0;
}
