/* Laneway, by its C API: a context for each process, and a worker for each thread. */
#define _GNU_SOURCE
#include <laneway.h>

/* A request of Laneway's, and where an atomic's old value goes; or else how many active messages have to have landed. */
typedef struct {
    laneway_request pending;
    void *old;
    long landed;
} Request;
#define HAS_OPERATIONS
#include "driver.h"

static laneway_context *context;
static laneway_worker *workers[MOST_THREADS];
static _Thread_local laneway_worker *worker;
static _Thread_local laneway_endpoint peer;
static _Thread_local laneway_remote *remote;
static _Thread_local long awaited, landed;

static const laneway_options on_host = {.size = sizeof on_host, .flags = LANEWAY_FLAG_HOST_MEMORY};

static void launch(void) {
    fork_follower();
    NEED(!laneway_open(NULL, 0, &context));
}

static void join(int thread) {
    laneway_bytes ours;
    char theirs[1 << 16];
    NEED(!laneway_worker_open(context, &worker) && !laneway_worker_address(worker, &ours));
    NEED(!laneway_connect(worker, theirs, swap(thread, ours.data, ours.length, theirs, sizeof theirs), &peer));
    workers[thread] = worker;
}

static inline bool start_send(void *from, size_t length, int tag, Request *request) {
    *request = (Request){0};
    NEED(!laneway_send(worker, peer, tag, from, length, &on_host, &request->pending));
    return request->pending != LANEWAY_NO_REQUEST;
}

static inline void start_receive(void *into, size_t length, int tag, Request *request) {
    static const laneway_endpoint anyone;
    *request = (Request){0};
    NEED(!laneway_receive(worker, anyone, tag, LANEWAY_WHOLE_TAG, into, length, &on_host, &request->pending));
}

static inline void finish(Request *request) {
    if (request->pending == LANEWAY_NO_REQUEST) {
        while (landed < request->landed) laneway_progress(worker);
        return;
    }
    laneway_outcome outcome;
    laneway_status status;
    while ((status = laneway_poll(worker, request->pending, &outcome)) == LANEWAY_PENDING) continue;
    NEED(!status);
    if (request->old) memcpy(request->old, &outcome.value, sizeof outcome.value);
}

static void on_landed(laneway_worker *own, const laneway_outcome *outcome, void *user) {
    (void)own, (void)user;
    NEED(!outcome->status);
    landed++;
}

/* The header is the offset at which the payload lands. */
static int32_t on_active(laneway_worker *own, const laneway_message *message, void *buffer) {
    size_t offset;
    NEED(message->header.length == sizeof offset);
    memcpy(&offset, message->header.data, sizeof offset);
    if (message->payload) {
        memcpy((char *)buffer + offset, message->payload, message->length);
        landed++;
        return 0;
    }
    laneway_options counted = on_host;
    counted.callback = on_landed;
    laneway_request request;
    NEED(!laneway_receive_message(own, message->id, (char *)buffer + offset, message->length, &counted, &request));
    return 0;
}

static void expose(int thread, void *buffer, size_t length) {
    if (operation == ACTIVE) NEED(!laneway_set_handler(worker, DATA_TAG, on_active, buffer));
    if (operation < PUT) return;
    laneway_region *region;
    laneway_span memory;
    laneway_bytes ours;
    char theirs[1 << 16];
    NEED(!laneway_register(context, buffer, length, LANEWAY_ACCESS_ALL, &region) && !laneway_region_key(region, &ours));
    NEED(!laneway_remote_open(context, theirs, swap(thread, ours.data, ours.length, theirs, sizeof theirs), &memory, &remote));
}

static inline bool start_output(void *from, size_t offset, Request *request) {
    laneway_request *pending = &request->pending;
    *request = (Request){0};
    if (operation == ACTIVE) NEED(!laneway_send_active(worker, peer, DATA_TAG, &offset, sizeof offset, from, size, &on_host, pending));
    if (operation == STREAM) NEED(!laneway_write(worker, peer, from, size, &on_host, pending));
    if (operation == PUT) NEED(!laneway_put(worker, peer, remote, offset, from, size, &on_host, pending));
    return *pending != LANEWAY_NO_REQUEST;
}

static inline void start_input(void *into, size_t offset, Request *request) {
    static const laneway_options exact = {.size = sizeof exact, .flags = LANEWAY_FLAG_HOST_MEMORY | LANEWAY_FLAG_EXACT};
    static const laneway_atomic_op add_zero = {.operation = LANEWAY_ATOMIC_OP_ADD, .width = 8, .fetches = 1};
    *request = (Request){.old = operation == FETCH_ADD ? into : NULL, .landed = operation == ACTIVE ? ++awaited : 0};
    if (operation == STREAM) NEED(!laneway_read(worker, peer, into, size, &exact, &request->pending));
    if (operation == GET) NEED(!laneway_get(worker, peer, remote, offset, into, size, &on_host, &request->pending));
    if (operation == FETCH_ADD) NEED(!laneway_atomic(worker, peer, remote, offset, &add_zero, NULL, &request->pending));
}

static void flush(void) {
    Request request = {0};
    NEED(!laneway_flush(worker, peer, NULL, &request.pending));
    finish(&request);
}

static void leave(void) {
    for (int thread = 0; thread < threads; thread++) NEED(!laneway_worker_close(workers[thread]));
}
