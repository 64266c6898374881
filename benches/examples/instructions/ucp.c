/* The traffic of main.rs through the UCP API, on whichever libucp the loader finds. */
#include <netinet/in.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define COUNTED __attribute__((noipa)) static void
#define NEED(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))
#define BURST(statement) for (int at = 0; at < BURST_LENGTH; at++) statement

enum { BURST_LENGTH = 32, ROUNDS = 2000, SIZE = 8, TAG = 7, HANDLER = 1 };

/* The sender's, and then the receiver's. */
static ucp_worker_h workers[2];
static ucp_ep_h endpoints[2];
static ucp_rkey_h key;
static uint64_t target;
static char buffer[SIZE];
static int handled;
static const ucp_request_param_t plain;

static inline void finish(int side, void *request) {
    if (!request) return;
    NEED(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(workers[side]);
    NEED(status == UCS_OK);
    ucp_request_free(request);
}

static inline void *tag_send(int side) { return ucp_tag_send_nbx(endpoints[side], buffer, SIZE, TAG, &plain); }

static inline void *tag_receive(int side) {
    return ucp_tag_recv_nbx(workers[side], buffer, SIZE, TAG, UINT64_MAX, &plain);
}

COUNTED counted_ucp_tag_send(void) { BURST(finish(0, tag_send(0))); }

COUNTED counted_ucp_tag_receive(void) {
    void *posted[BURST_LENGTH];
    BURST(posted[at] = tag_receive(1));
    BURST(finish(1, posted[at]));
}

__attribute__((always_inline)) static inline void tag_exchange(void) {
    for (int message = 0; message < BURST_LENGTH; message++) {
        int side = message % 2;
        void *posted = tag_receive(!side);
        finish(side, tag_send(side));
        finish(!side, posted);
    }
}

COUNTED counted_ucp_tag_exchange(void) { tag_exchange(); }

COUNTED counted_ucp_listening_exchange(void) { tag_exchange(); }

static inline void *active_send(int side) {
    return ucp_am_send_nbx(endpoints[side], HANDLER, NULL, 0, buffer, SIZE, &plain);
}

COUNTED counted_ucp_active_exchange(void) {
    for (handled = 0; handled < BURST_LENGTH;) {
        int before = handled, side = before % 2;
        finish(side, active_send(side));
        while (handled == before) ucp_worker_progress(workers[!side]);
    }
}

COUNTED counted_ucp_active_send(void) { BURST(finish(0, active_send(0))); }

COUNTED counted_ucp_active_receive(void) {
    for (handled = 0; handled < BURST_LENGTH;) ucp_worker_progress(workers[1]);
}

COUNTED counted_ucp_stream_write(void) { BURST(finish(0, ucp_stream_send_nbx(endpoints[0], buffer, SIZE, &plain))); }

COUNTED counted_ucp_stream_read(void) {
    ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t length;
    BURST(finish(1, ucp_stream_recv_nbx(endpoints[1], buffer, SIZE, &length, &whole)));
}

COUNTED counted_ucp_put(void) { BURST(finish(0, ucp_put_nbx(endpoints[0], buffer, SIZE, target, key, &plain))); }

COUNTED counted_ucp_empty_poll(void) { BURST(ucp_worker_progress(workers[1])); }

static ucs_status_t handle(void *argument, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    (void)argument, (void)header, (void)header_length, (void)data, (void)param;
    handled += length == SIZE;
    return UCS_OK;
}

static void settle(void) {
    sched_yield();
    while (ucp_worker_progress(workers[0]) + ucp_worker_progress(workers[1])) {}
}

static void ignore(ucp_conn_request_h request, void *argument) { (void)request, (void)argument; }

static void listen_once(void) {
    static ucp_listener_h listeners[2];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_params_t wanted = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .conn_handler = {ignore, NULL}};
    if (listeners[0]) return;
    for (int side = 0; side < 2; side++) NEED(!ucp_listener_create(workers[side], &wanted, &listeners[side]));
    /* A port that was just used is polled every time, for 10 ms. */
    for (int round = 0; round < 10000; round++) settle();
}

static void connect_workers(ucp_context_h context) {
    ucp_worker_params_t single = {0};
    for (int side = 0; side < 2; side++) NEED(!ucp_worker_create(context, &single, &workers[side]));
    for (int side = 0; side < 2; side++) {
        ucp_address_t *address;
        size_t length;
        NEED(!ucp_worker_get_address(workers[!side], &address, &length));
        ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        NEED(!ucp_ep_create(workers[side], &peer, &endpoints[side]));
    }
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = HANDLER, .cb = handle};
    for (int side = 0; side < 2; side++) NEED(!ucp_worker_set_am_recv_handler(workers[side], &handler));
}

static void map_target(ucp_context_h context) {
    ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = SIZE,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t given = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    void *packed;
    size_t length;
    NEED(!ucp_mem_map(context, &wanted, &memory) && !ucp_mem_query(memory, &given));
    NEED(!ucp_rkey_pack(context, memory, &packed, &length) && !ucp_ep_rkey_unpack(endpoints[0], packed, &key));
    target = (uintptr_t)given.address;
}

/* A ring grows once its pair is busy, and until then a burst does not fit. */
static void warm_up(void) {
    for (int round = 0; round < ROUNDS; round++) {
        void *sent[BURST_LENGTH], *posted[BURST_LENGTH];
        BURST((posted[at] = tag_receive(1), sent[at] = tag_send(0)));
        while (ucp_request_check_status(posted[BURST_LENGTH - 1]) == UCS_INPROGRESS) settle();
        BURST((finish(0, sent[at]), finish(1, posted[at])));
    }
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*first)(void), (*second)(void);
    } cases[] = {
        {"tag", counted_ucp_tag_send, counted_ucp_tag_receive},
        {"tag_exchange", counted_ucp_tag_exchange, settle},
        {"active", counted_ucp_active_send, counted_ucp_active_receive},
        {"active_exchange", counted_ucp_active_exchange, settle},
        {"stream",  counted_ucp_stream_write, counted_ucp_stream_read},
        {"put", counted_ucp_put, settle},
        {"empty_poll", counted_ucp_empty_poll, settle},
        {"listening_exchange", listen_once, counted_ucp_listening_exchange},
    };
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA};
    ucp_context_h context;
    NEED(!ucp_init(&wanted, NULL, &context));
    connect_workers(context);
    warm_up();
    map_target(context);
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        if (argc > 1 && strcmp(argv[1], cases[at].name)) continue;
        for (int round = 0; round < ROUNDS; round++) cases[at].first(), cases[at].second(), settle();
    }
}
