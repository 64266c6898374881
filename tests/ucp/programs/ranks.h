/* What the programs that check MPI's collectives share. */
#include <mpi.h>
#include <stdio.h>

#define REQUIRE(holds) ((holds) ? (void)0 : fail(#holds, __LINE__))
#define EACH(at, count) for (int at = 0; at < (count); at++)

static inline void fail(const char *what, int line)
{
    fprintf(stderr, "line %d: not %s\n", line, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static inline int value(int rank, int at)
{
    return rank * 1000003 + at * 7 + 1;
}
