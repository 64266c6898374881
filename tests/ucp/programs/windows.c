/* Does what OpenCoarrays does for allocatable components: attaches many regions to one window, and reads each.
 * Open MPI 4's component for UCX takes only 32. Rank 0 prints the window's name, which tells the component. */
#include <mpi.h>
#include <stdio.h>

enum { REGIONS = 40, LENGTH = 4096 };

int main(int argc, char **argv) {
    static int regions[REGIONS][LENGTH];
    MPI_Aint ours[REGIONS], theirs[REGIONS];
    MPI_Win window;
    char name[MPI_MAX_OBJECT_NAME];
    int rank, length, right = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int at = 0; at < REGIONS; at++) {
        regions[at][0] = rank * REGIONS + at;
        MPI_Win_attach(window, regions[at], sizeof(int));
        MPI_Get_address(regions[at], &ours[at]);
    }
    MPI_Sendrecv(ours, REGIONS, MPI_AINT, !rank, 0, theirs, REGIONS, MPI_AINT, !rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int at = 0; at < REGIONS; at++) {
        int value = -1;
        MPI_Win_lock(MPI_LOCK_SHARED, !rank, 0, window);
        MPI_Get(&value, 1, MPI_INT, !rank, theirs[at], 1, MPI_INT, window);
        MPI_Win_unlock(!rank, window);
        right += value == (1 - rank) * REGIONS + at;
    }
    MPI_Win_get_name(window, name, &length);
    MPI_Win_free(&window);
    if (rank == 0)
        printf("seen: %s by %s\n", name, argv[0]);
    printf("rank %d is %s\n", rank, right == REGIONS ? "right" : "wrong");
    return MPI_Finalize();
}
