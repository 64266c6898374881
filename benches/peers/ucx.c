/* UCX, by its UCP API: a context for each process, and a worker for each thread. */
#define _GNU_SOURCE
#include <ucp/api/ucp.h>

typedef void *Request;
#include "driver.h"

static ucp_context_h context;
static _Thread_local ucp_worker_h worker;
static _Thread_local ucp_ep_h endpoint;
static ucp_worker_h workers[MOST_THREADS];

/* Like `laneway perf`, it says that its buffers are on the host. */
static const ucp_request_param_t on_host = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                            .memory_type = UCS_MEMORY_TYPE_HOST};

static void launch(void) {
    fork_follower();
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG,
                           .mt_workers_shared = threads > 1};
    NEED(!ucp_init(&wanted, NULL, &context));
}

static void join(int thread) {
    ucp_worker_params_t alone = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_address_t *ours;
    size_t length;
    char theirs[1 << 16];
    NEED(!ucp_worker_create(context, &alone, &worker) && !ucp_worker_get_address(worker, &ours, &length));
    swap(thread, ours, length, theirs, sizeof theirs);
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    NEED(!ucp_ep_create(worker, &peer, &endpoint));
    workers[thread] = worker;
}

static inline bool start_send(void *from, size_t length, int tag, Request *request) {
    *request = ucp_tag_send_nbx(endpoint, from, length, tag, &on_host);
    return *request != NULL;
}

static inline void start_receive(void *into, size_t length, int tag, Request *request) {
    *request = ucp_tag_recv_nbx(worker, into, length, tag, UINT64_MAX, &on_host);
}

static inline void finish(Request *request) {
    if (!*request) return;
    NEED(!UCS_PTR_IS_ERR(*request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(*request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    NEED(status == UCS_OK);
    ucp_request_free(*request);
}

/* A send that has completed may still need progress, so this goes on until the other side has finished too. */
static void leave(void) {
    char done = 0;
    NEED(write(lines[0][side], &done, 1) == 1);
    while (recv(lines[0][side], &done, 1, MSG_DONTWAIT) < 0) {
        for (int thread = 0; thread < threads; thread++) ucp_worker_progress(workers[thread]);
    }
}
