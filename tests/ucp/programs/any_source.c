/* Two ranks on one host receive late from any source, as PETSc does, and then check that they share that host. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { ROUNDS = 20, UNUSED_TAG = 999 };

static int exchange(int rank, int tag) {
    int received = -1, found;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        /* The message is taken in before its receive is posted. */
        usleep(2000);
        MPI_Iprobe(MPI_ANY_SOURCE, UNUSED_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    }
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(&tag, 1, MPI_INT, !rank, tag, MPI_COMM_WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    return received == tag;
}

int main(void) {
    int rank, together, right = 0;
    MPI_Comm host;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int tag = 0; tag < ROUNDS; tag++)
        right += exchange(rank, tag);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &together);
    MPI_Comm_free(&host);
    printf("rank %d is %s\n", rank, right == ROUNDS && together == 2 ? "right" : "wrong");
    return MPI_Finalize();
}
