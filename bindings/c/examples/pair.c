/*
 * Two processes: the owner offers a region, and the visitor puts a greeting there. This is also valid C++.
 *
 *     cc pair.c $(pkg-config --cflags --libs laneway) -o pair
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include <laneway.h>

enum { KEY_TAG = 1, READY_TAG = 2, REGION_SIZE = 4096 };

static void check(laneway_status status) {
    if (status < 0) {
        fprintf(stderr, "error: %s\n", laneway_error_text());
        exit(1);
    }
}

static void own(laneway_context *context, laneway_worker *worker, int from_visitor) {
    /* A runtime passes addresses round by its own means, such as PMIx. Here that is a pipe. */
    char address[4096];
    ssize_t length = read(from_visitor, address, sizeof address);
    laneway_endpoint visitor;
    check(laneway_connect(worker, address, length > 0 ? (size_t)length : 0, &visitor));

    void *memory;
    laneway_region *region;
    laneway_bytes key;
    laneway_request request;
    check(laneway_allocate(context, REGION_SIZE, LANEWAY_ACCESS_WRITE, &memory, &region));
    check(laneway_region_key(region, &key));
    check(laneway_send(worker, visitor, KEY_TAG, key.data, key.length, NULL, &request));
    check(laneway_wait(worker, request, NULL));

    const char *route;
    check(laneway_route(worker, visitor, key.length, &route));
    printf("the key went by %s\n", route);

    check(laneway_receive(worker, visitor, READY_TAG, LANEWAY_WHOLE_TAG, NULL, 0, NULL, &request));
    check(laneway_wait(worker, request, NULL));
    printf("the region holds \"%s\"\n", (const char *)memory);
    check(laneway_region_close(region));
}

static void visit(laneway_context *context, laneway_worker *worker, int to_owner) {
    laneway_bytes address;
    check(laneway_worker_address(worker, &address));
    if (write(to_owner, address.data, address.length) < 0) exit(1);

    /* A receive from anyone cannot notice that the owner has died, so it gets a time limit. */
    char key[1024];
    laneway_options patient = {sizeof patient, 0, 30000000000, NULL, NULL, NULL, NULL, NULL};
    laneway_request request;
    laneway_outcome received;
    check(laneway_receive(worker, LANEWAY_ANYONE, KEY_TAG, LANEWAY_WHOLE_TAG, key, sizeof key, &patient, &request));
    check(laneway_wait(worker, request, &received));

    static const char greeting[] = "hello";
    laneway_span memory;
    laneway_remote *remote;
    check(laneway_remote_open(context, key, received.length, &memory, &remote));
    check(laneway_put_notify(worker, received.source, remote, 0, READY_TAG, greeting, sizeof greeting, NULL, &request));
    check(laneway_wait(worker, request, NULL));
    check(laneway_remote_close(remote));
}

int main(void) {
    int line[2], status = 0;
    pid_t child = pipe(line) ? -1 : fork();
    if (child < 0) return 1;
    close(line[child ? 1 : 0]);

    laneway_context *context;
    laneway_worker *worker;
    check(laneway_open(NULL, 0, &context));
    check(laneway_worker_open(context, &worker));
    if (child) own(context, worker, line[0]);
    else visit(context, worker, line[1]);
    check(laneway_worker_close(worker));
    check(laneway_close(context));

    return child && (waitpid(child, &status, 0) < 0 || status);
}
