/* MPI, as two ranks of one thread each. */
#define _GNU_SOURCE
#include <mpi.h>

typedef MPI_Request Request;
#include "driver.h"

static void launch(void) {
    NEED(threads == 1);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &side);
}

static void join(int thread) { (void)thread; }

static inline bool start_send(void *from, size_t length, int tag, Request *request) {
    MPI_Isend(from, length, MPI_BYTE, !side, tag, MPI_COMM_WORLD, request);
    return true;
}

static inline void start_receive(void *into, size_t length, int tag, Request *request) {
    MPI_Irecv(into, length, MPI_BYTE, !side, tag, MPI_COMM_WORLD, request);
}

static inline void finish(Request *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

static void leave(void) { MPI_Finalize(); }
