/* A job of several processes, each with a worker and a rank in the group of all. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

enum { RANKS = 3, I32 = LANEWAY_ELEMENT_I32, SUM = LANEWAY_REDUCTION_SUM };

static laneway_context *context;
static laneway_worker *worker;
static laneway_group world;
static laneway_request request;
static size_t rank;

/* How the operation ends that `call` starts, with &request as its last argument. */
#define ENDED(call) (SUCCEEDS(call), laneway_wait(worker, request, NULL))

/* Writes an address on loopback at which nothing listens. */
static inline void free_address(char text[static 32]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(!bind(probe, (void *)&address, length) && !getsockname(probe, (void *)&address, &length) && !close(probe));
    snprintf(text, 32, "127.0.0.1:%d", ntohs(address.sin_port));
}

/* Runs `body` on every rank, after `prepare` unless that is null. Rank 1 joins as a launcher's process would. */
static inline void run_ranks(void (*prepare)(void), void (*body)(void)) {
    char address[32], size[8];
    free_address(address);
    for (rank = 0; rank < RANKS; rank++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child) continue;
        alarm(300);
        if (prepare) prepare();
        snprintf(size, sizeof size, "%d", RANKS);
        setenv("RANK", "1", 1), setenv("WORLD_SIZE", size, 1), setenv("LANEWAY_JOIN_ADDRESS", address, 1);
        SUCCEEDS(laneway_open(NULL, 0, &context));
        SUCCEEDS(laneway_worker_open(context, &worker));
        if (rank == 1) SUCCEEDS(laneway_group_from_env(worker, &world));
        else SUCCEEDS(laneway_group_join(worker, address, rank, RANKS, &world));
        body();
        if (worker) SUCCEEDS(laneway_worker_close(worker));
        SUCCEEDS(laneway_close(context));
        exit(0);
    }
    int failures = 0;
    for (int status; wait(&status) > 0;) failures += status != 0;
    REQUIRE(failures == 0);
}
