/* Rank 0 sends tag 1, and rank 1 waits for tag 2 until a file named `go` exists. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int rank, word = 7, is_done = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) {
        MPI_Send(&word, 1, MPI_INT, 1, 1, MPI_COMM_WORLD);
    } else {
        MPI_Request wrong;
        MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &wrong);
        MPI_Probe(0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        FILE *ready = fopen("pid", "w");
        fprintf(ready, "%d\n", getpid());
        fclose(ready);
        while (access("go", F_OK))
            MPI_Test(&wrong, &is_done, MPI_STATUS_IGNORE);
        MPI_Cancel(&wrong);
        MPI_Wait(&wrong, MPI_STATUS_IGNORE);
        MPI_Recv(&word, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return MPI_Finalize();
}
