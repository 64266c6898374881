/* Collectives whose buffers are on a GPU on some ranks, and then on all. With an argument, a kernel of the stand-in fails. */
#include <dlfcn.h>
#include <stdint.h>

#include "ranks.h"

enum { SHORT = 1000, LONG = 300000, LAUNCH_FAILED = 719 };

/* Calls the driver, which is loaded as the program runs. */
#define CU(name, ...) REQUIRE(((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)

static void *driver, *device;
static int rank, size, numbers[LONG];

static void copy(void *into, const void *from, int count)
{
    CU(cuMemcpyAsync, into, from, count * sizeof(int), NULL);
    CU(cuStreamSynchronize, NULL);
}

/* Returns how many kernels the stand-in has launched for it. */
static uint64_t sum(int count, int round, int is_from_device, int is_into_device)
{
    uint64_t (*calls)(const char *) = dlsym(driver, "stand_in_calls"), before = calls ? calls("cuLaunchKernel") : 0;
    EACH(at, count) numbers[at] = at + round;
    copy(device, numbers, count);
    void *from = is_from_device == is_into_device ? MPI_IN_PLACE : is_from_device ? device : numbers;
    MPI_Allreduce(from, is_into_device ? device : numbers, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (is_into_device)
        copy(numbers, device, count);
    EACH(at, count) REQUIRE(numbers[at] == size * (at + round));
    return calls ? calls("cuLaunchKernel") - before : 0;
}

static void swap(int count, int is_on_device)
{
    EACH(at, size * count) numbers[at] = value(rank, at);
    copy(device, numbers, size * count);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_INT, is_on_device ? device : numbers, count, MPI_INT, MPI_COMM_WORLD);
    if (is_on_device)
        copy(numbers, device, size * count);
    EACH(at, size * count) REQUIRE(numbers[at] == value(at / count, rank * count + at % count));
}

int main(int argc, char **argv)
{
    void *context = NULL;
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW)))
        return puts(dlerror()), 1;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    CU(cuCtxPushCurrent_v2, context);
    CU(cuMemAlloc_v2, &device, sizeof numbers);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EACH(round, 12) sum(round % 4 ? SHORT : LONG, round, rank % 2 && round % 3, rank % 2);
    EACH(round, 4) swap(round % 2 ? 3 : LONG / size, round > 1 || rank % 2);
    /* The ranks soon agree to leave their buffers on the device, though every other sum is on the host. */
    EACH(round, 600) sum(round % 100 ? SHORT : LONG, round, round % 2 == 0, round % 2 == 0);
    if (argc > 1 && rank == 0)
        ((void (*)(const char *, uint32_t, uint64_t))dlsym(driver, "stand_in_fail"))("run reduce", LAUNCH_FAILED, 1);
    uint64_t launched = sum(2, 0, 1, 1);
    MPI_Finalize();
    printf("rank %d launched %d kernels at last, and is right\n", rank, (int)launched);
    return 0;
}
