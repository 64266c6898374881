/* Two ranks finalize after a long send that is cancelled, and that nobody receives. */
#include <mpi.h>
#include <stdio.h>

int main(void) {
    static char buffer[1 << 20];
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) {
        MPI_Request request;
        MPI_Isend(buffer, sizeof buffer, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &request);
        MPI_Cancel(&request);
        MPI_Request_free(&request);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d is %s\n", rank, MPI_Finalize() == MPI_SUCCESS ? "right" : "wrong");
    return 0;
}
