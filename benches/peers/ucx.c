/* UCX, by its UCP API: a context for each process, and a worker for each thread. */
#define _GNU_SOURCE
#include <ucp/api/ucp.h>

/* A request of UCX's, or else how many active messages have to have landed. */
typedef struct {
    void *pending;
    long landed;
    /* An active message's header has to last as long as its send. */
    size_t header;
} Request;
#define HAS_OPERATIONS
#include "driver.h"

static ucp_context_h context;
static _Thread_local ucp_worker_h worker;
static _Thread_local ucp_ep_h endpoint;
static ucp_worker_h workers[MOST_THREADS];
static _Thread_local ucp_rkey_h key;
static _Thread_local uint64_t remote;
static _Thread_local long awaited, landed;

/* Like `laneway perf`, it says that its buffers are on the host. */
static const ucp_request_param_t on_host = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                            .memory_type = UCS_MEMORY_TYPE_HOST};

static void launch(void) {
    fork_follower();
    static const uint64_t features[] = {0, UCP_FEATURE_AM, UCP_FEATURE_STREAM, UCP_FEATURE_RMA, UCP_FEATURE_RMA, UCP_FEATURE_AMO64};
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG | features[operation],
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
    *request = (Request){.pending = ucp_tag_send_nbx(endpoint, from, length, tag, &on_host)};
    return request->pending != NULL;
}

static inline void start_receive(void *into, size_t length, int tag, Request *request) {
    *request = (Request){.pending = ucp_tag_recv_nbx(worker, into, length, tag, UINT64_MAX, &on_host)};
}

static inline void finish(Request *request) {
    if (!request->pending) {
        while (landed < request->landed) ucp_worker_progress(worker);
        return;
    }
    NEED(!UCS_PTR_IS_ERR(request->pending));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request->pending)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    NEED(status == UCS_OK);
    ucp_request_free(request->pending);
}

static void on_landed(void *request, ucs_status_t status, size_t length, void *user) {
    (void)length, (void)user;
    NEED(status == UCS_OK);
    landed++;
    ucp_request_free(request);
}

/* The header is the offset at which the payload lands. */
static ucs_status_t on_active(void *buffer, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *about) {
    size_t offset;
    NEED(header_length == sizeof offset);
    memcpy(&offset, header, sizeof offset);
    if (!(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        memcpy((char *)buffer + offset, data, length);
        landed++;
        return UCS_OK;
    }
    ucp_request_param_t counted = on_host;
    counted.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, counted.cb.recv_am = on_landed;
    NEED(!UCS_PTR_IS_ERR(ucp_am_recv_data_nbx(worker, data, (char *)buffer + offset, length, &counted)));
    return UCS_INPROGRESS;
}

static void expose(int thread, void *buffer, size_t length) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = DATA_TAG, .cb = on_active, .arg = buffer};
    if (operation == ACTIVE) NEED(!ucp_worker_set_am_recv_handler(worker, &handler));
    if (operation < PUT) return;
    ucp_mem_map_params_t heap = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                 .address = buffer, .length = length};
    ucp_mem_h memory;
    void *ours;
    char theirs[1 << 16];
    NEED(!ucp_mem_map(context, &heap, &memory) && !ucp_rkey_pack(context, memory, &ours, &length));
    swap(thread, &buffer, sizeof buffer, &remote, sizeof remote);
    swap(thread, ours, length, theirs, sizeof theirs);
    NEED(!ucp_ep_rkey_unpack(endpoint, theirs, &key));
}

static inline bool start_output(void *from, size_t offset, Request *request) {
    *request = (Request){.header = offset};
    if (operation == ACTIVE) request->pending = ucp_am_send_nbx(endpoint, DATA_TAG, &request->header, sizeof offset, from, size, &on_host);
    if (operation == STREAM) request->pending = ucp_stream_send_nbx(endpoint, from, size, &on_host);
    if (operation == PUT) request->pending = ucp_put_nbx(endpoint, from, size, remote + offset, key, &on_host);
    return request->pending != NULL;
}

static inline void start_input(void *into, size_t offset, Request *request) {
    static const uint64_t zero;
    ucp_request_param_t options = on_host;
    size_t length;
    *request = (Request){.landed = operation == ACTIVE ? ++awaited : 0};
    if (operation == STREAM) {
        options.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS, options.flags = UCP_STREAM_RECV_FLAG_WAITALL;
        request->pending = ucp_stream_recv_nbx(endpoint, into, size, &length, &options);
    } else if (operation == GET) {
        request->pending = ucp_get_nbx(endpoint, into, size, remote + offset, key, &on_host);
    } else if (operation == FETCH_ADD) {
        options.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        options.datatype = ucp_dt_make_contig(sizeof zero), options.reply_buffer = into;
        request->pending = ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, &zero, 1, remote + offset, key, &options);
    }
}

static void flush(void) { finish(&(Request){.pending = ucp_ep_flush_nbx(endpoint, &on_host)}); }

/* A send that has completed may still need progress, so this goes on until the other side has finished too. */
static void leave(void) {
    char done = 0;
    NEED(write(lines[0][side], &done, 1) == 1);
    while (recv(lines[0][side], &done, 1, MSG_DONTWAIT) < 0) {
        for (int thread = 0; thread < threads; thread++) ucp_worker_progress(workers[thread]);
    }
}
