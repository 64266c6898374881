/* An allreduce in which odd ranks' buffers are on a GPU, and even ranks' on the host. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1000 };

/* Calls the driver, which is loaded as the program runs. */
#define CU(name, ...) \
    (((int (*)())dlsym(driver, #name))(__VA_ARGS__) ? (void)(puts(#name " failed"), MPI_Abort(MPI_COMM_WORLD, 1)) : (void)0)

int main(int argc, char **argv)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL, *device = NULL;
    if (!driver)
        return puts(dlerror()), 1;
    int rank, size, numbers[COUNT], wrong = 0;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    CU(cuCtxPushCurrent_v2, context);
    CU(cuMemAlloc_v2, &device, sizeof numbers);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int round = 0; round < 12; round++) {
        for (int at = 0; at < COUNT; at++)
            numbers[at] = at + round;
        CU(cuMemcpyAsync, device, numbers, sizeof numbers, NULL);
        CU(cuStreamSynchronize, NULL);
        void *buffer = rank % 2 ? device : numbers;
        MPI_Allreduce(rank % 2 && round % 2 ? numbers : MPI_IN_PLACE, buffer, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        if (rank % 2)
            CU(cuMemcpyAsync, numbers, device, sizeof numbers, NULL);
        CU(cuStreamSynchronize, NULL);
        for (int at = 0; at < COUNT; at++)
            wrong |= numbers[at] != size * (at + round);
    }
    MPI_Finalize();
    printf("rank %d is %s\n", rank, wrong ? "wrong" : "right");
    return wrong;
}
