/* A libmpi with MPICH's binary interface that calls Open MPI, for OSU's collectives on the world.
 *
 * It has only what they call without derived datatypes. They bind lazily, so the loader names any other function
 * as it ends the program. Open MPI's errors are fatal, so of its error codes only 0 matters, which the two share. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* mpi.h has declared these names with other types, so each gets its name only in the object file. */
#define EXPORT(result, name, ...)                                                                                      \
    result mpich_##name(__VA_ARGS__) __asm__("MPI_" #name);                                                            \
    result mpich_##name(__VA_ARGS__)

/* MPICH's handles are numbers. */
enum {
    MPICH_COMM_WORLD = 0x44000000,
    MPICH_CHAR = 0x4c000101,
    MPICH_SIGNED_CHAR = 0x4c000118,
    MPICH_INT = 0x4c000405,
    MPICH_FLOAT = 0x4c00040a,
    MPICH_DOUBLE = 0x4c00080b,
    MPICH_MAX = 0x58000001,
    MPICH_MIN = 0x58000002,
    MPICH_SUM = 0x58000003,
};

static _Noreturn void unknown(const char *kind, int handle)
{
    fprintf(stderr, "there is no translation for MPICH's %s %#x\n", kind, (unsigned)handle);
    exit(1);
}

static MPI_Comm comm_of(int handle)
{
    if (handle != MPICH_COMM_WORLD)
        unknown("communicator", handle);
    return MPI_COMM_WORLD;
}

static MPI_Datatype type_of(int handle)
{
    switch (handle) {
    case MPICH_CHAR: return MPI_CHAR;
    case MPICH_SIGNED_CHAR: return MPI_SIGNED_CHAR;
    case MPICH_INT: return MPI_INT;
    case MPICH_FLOAT: return MPI_FLOAT;
    case MPICH_DOUBLE: return MPI_DOUBLE;
    default: unknown("datatype", handle);
    }
}

static MPI_Op op_of(int handle)
{
    switch (handle) {
    case MPICH_MAX: return MPI_MAX;
    case MPICH_MIN: return MPI_MIN;
    case MPICH_SUM: return MPI_SUM;
    default: unknown("operation", handle);
    }
}

static void *buffer_of(void *address)
{
    return address == (void *)-1 ? MPI_IN_PLACE : address;
}

EXPORT(int, Init, int *argc, char ***argv)
{
    return PMPI_Init(argc, argv);
}

EXPORT(int, Finalize, void)
{
    return PMPI_Finalize();
}

EXPORT(int, Abort, int comm, int code)
{
    return PMPI_Abort(comm_of(comm), code);
}

EXPORT(int, Comm_rank, int comm, int *rank)
{
    return PMPI_Comm_rank(comm_of(comm), rank);
}

EXPORT(int, Comm_size, int comm, int *size)
{
    return PMPI_Comm_size(comm_of(comm), size);
}

EXPORT(int, Type_size, int type, int *size)
{
    return PMPI_Type_size(type_of(type), size);
}

/* MPICH's callers have room for 128 bytes. */
EXPORT(int, Type_get_name, int type, char *name, int *length)
{
    _Static_assert(MPI_MAX_OBJECT_NAME <= 128, "a name may not fit");
    return PMPI_Type_get_name(type_of(type), name, length);
}

/* A request is known by its Fortran handle. OSU never reads a status. */
EXPORT(int, Wait, const int *request, void *status)
{
    (void)status;
    MPI_Request own = PMPI_Request_f2c(*request);
    return PMPI_Wait(&own, MPI_STATUS_IGNORE);
}

static int begun(int error, const MPI_Request *own, int *request)
{
    *request = PMPI_Request_c2f(*own);
    return error;
}

#define SPREAD(...) __VA_ARGS__

/* Exports a collective's two forms. Its parameters, and what Open MPI gets for them, are each in brackets. */
#define COLLECTIVE(blocking, immediate, parameters, arguments)                                                         \
    EXPORT(int, blocking, SPREAD parameters)                                                                           \
    {                                                                                                                  \
        return PMPI_##blocking(SPREAD arguments);                                                                      \
    }                                                                                                                  \
    EXPORT(int, immediate, SPREAD parameters, int *request)                                                            \
    {                                                                                                                  \
        MPI_Request own = MPI_REQUEST_NULL;                                                                            \
        return begun(PMPI_##immediate(SPREAD arguments, &own), &own, request);                                         \
    }

COLLECTIVE(Barrier, Ibarrier, (int comm), (comm_of(comm)))

COLLECTIVE(Bcast, Ibcast, (void *buffer, int count, int type, int root, int comm),
           (buffer, count, type_of(type), root, comm_of(comm)))

COLLECTIVE(Allreduce, Iallreduce, (void *out, void *in, int count, int type, int op, int comm),
           (buffer_of(out), in, count, type_of(type), op_of(op), comm_of(comm)))

COLLECTIVE(Reduce, Ireduce, (void *out, void *in, int count, int type, int op, int root, int comm),
           (buffer_of(out), in, count, type_of(type), op_of(op), root, comm_of(comm)))

COLLECTIVE(Reduce_scatter, Ireduce_scatter, (void *out, void *in, const int *counts, int type, int op, int comm),
           (buffer_of(out), in, counts, type_of(type), op_of(op), comm_of(comm)))

COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, (void *out, void *in, int count, int type, int op, int comm),
           (buffer_of(out), in, count, type_of(type), op_of(op), comm_of(comm)))

/* One side of a collective that moves data, with one count or with a count and a place for each rank. */
#define EVEN(side) void *side, int side##_count, int side##_type
#define EVEN_OF(side) buffer_of(side), side##_count, type_of(side##_type)
#define VARIED(side) void *side, const int *side##_counts, const int *side##_places, int side##_type
#define VARIED_OF(side) buffer_of(side), side##_counts, side##_places, type_of(side##_type)

COLLECTIVE(Allgather, Iallgather, (EVEN(out), EVEN(in), int comm), (EVEN_OF(out), EVEN_OF(in), comm_of(comm)))

COLLECTIVE(Allgatherv, Iallgatherv, (EVEN(out), VARIED(in), int comm), (EVEN_OF(out), VARIED_OF(in), comm_of(comm)))

COLLECTIVE(Alltoall, Ialltoall, (EVEN(out), EVEN(in), int comm), (EVEN_OF(out), EVEN_OF(in), comm_of(comm)))

COLLECTIVE(Alltoallv, Ialltoallv, (VARIED(out), VARIED(in), int comm), (VARIED_OF(out), VARIED_OF(in), comm_of(comm)))

COLLECTIVE(Gather, Igather, (EVEN(out), EVEN(in), int root, int comm), (EVEN_OF(out), EVEN_OF(in), root, comm_of(comm)))

COLLECTIVE(Gatherv, Igatherv, (EVEN(out), VARIED(in), int root, int comm),
           (EVEN_OF(out), VARIED_OF(in), root, comm_of(comm)))

COLLECTIVE(Scatter, Iscatter, (EVEN(out), EVEN(in), int root, int comm),
           (EVEN_OF(out), EVEN_OF(in), root, comm_of(comm)))

COLLECTIVE(Scatterv, Iscatterv, (VARIED(out), EVEN(in), int root, int comm),
           (VARIED_OF(out), EVEN_OF(in), root, comm_of(comm)))
