/* A host that loads the library named by its argument, and unloads it, at last while its threads are inside it. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <laneway.h>

enum { THREADS = 4, ROUNDS = 200 };

#define CHECK(fact) ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #fact), abort()))
#define FUNCTIONS(X) X(open) X(close) X(worker_open) X(worker_close) X(worker_address) X(connect) X(send) X(receive) X(wait)
#define DECLARE(name) __typeof__(laneway_##name) *name;
#define FIND(name) CHECK((api.name = (__typeof__(api.name))dlsym(library, "laneway_" #name)));

static struct {
    FUNCTIONS(DECLARE)
} api;
static atomic_int under_way, is_unloaded;

static void *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    FUNCTIONS(FIND)
    return library;
}

/* Sends to itself until it has done so for many rounds with the library unloaded. */
static void *talk(void *unused) {
    laneway_context *context;
    laneway_worker *worker;
    laneway_bytes address;
    laneway_endpoint myself;
    CHECK(!api.open(NULL, 0, &context) && !api.worker_open(context, &worker) && !api.worker_address(worker, &address));
    CHECK(!api.connect(worker, address.data, address.length, &myself));
    under_way++;
    for (int round = 0, got; round < ROUNDS; round += is_unloaded) {
        laneway_request sending, receiving;
        laneway_outcome outcome;
        CHECK(!api.receive(worker, myself, 1, LANEWAY_WHOLE_TAG, &got, sizeof got, NULL, &receiving));
        CHECK(!api.send(worker, myself, 1, &round, sizeof round, NULL, &sending));
        CHECK(!api.wait(worker, sending, &outcome) && !api.wait(worker, receiving, &outcome) && got == round);
    }
    CHECK(!api.worker_close(worker) && !api.close(context));
    return unused;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    alarm(60);
    CHECK(!dlclose(load(arguments[1])));
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD);
    CHECK(library && !dlclose(library));

    pthread_t threads[THREADS];
    library = load(arguments[1]);
    for (int at = 0; at < THREADS; at++) CHECK(!pthread_create(&threads[at], NULL, talk, NULL));
    while (under_way < THREADS) usleep(1000);
    CHECK(!dlclose(library));
    is_unloaded = 1;
    for (int at = 0; at < THREADS; at++) CHECK(!pthread_join(threads[at], NULL));

    /* A fork runs the handlers that the plugins have left. */
    int status;
    if (fork() == 0) _exit(0);
    CHECK(wait(&status) > 0 && status == 0);
    library = load(arguments[1]);
    talk(NULL);
    return dlclose(library);
}
