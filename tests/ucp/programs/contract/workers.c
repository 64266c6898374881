/* Addresses, listeners, failure, sleep and threads. */
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "rig.h"

LANEWAY_CASE(an_address_can_be_read_for_4096_bytes_and_is_always_the_same) {
    ucp_address_t *first, *second;
    size_t length;
    OK(ucp_worker_get_address(sender, &first, &length));
    OK(ucp_worker_get_address(sender, &second, &length));
    CHECK(length < 4096 && memcmp(first, second, 4096) == 0);
    ucp_worker_release_address(sender, first);
    ucp_worker_release_address(sender, second);
}

LANEWAY_CASE(the_context_names_laneway_and_the_version_is_plain) {
    FILE *text = fmemopen(sink, LARGE, "w");
    CHECK(text);
    ucp_context_print_info(context, text);
    fclose(text);
    CHECK(strstr(sink, "Laneway") && strstr(sink, "#      resource 0  :  md 0  dev 0  flags -- "));
    CHECK(strcmp(ucp_get_version_string(), "1.22.0") == 0);
}

static void carries(ucp_ep_h endpoint, ucp_worker_h to) {
    void *receive = ucp_tag_recv_nbx(to, memset(sink, 0, LARGE), LARGE, 1, EVERY_BIT, &plain);
    OK(finish(ucp_tag_send_nbx(endpoint, source, LARGE, 1, &plain)));
    OK(finish(receive));
    CHECK(memcmp(sink, source, LARGE) == 0);
}

CASE(closing_one_of_two_endpoints_to_a_peer_leaves_the_other) {
    ucp_ep_h second = join(sender, receiver);
    carries(second, receiver);
    OK(finish(ucp_ep_close_nb(second, UCP_EP_CLOSE_MODE_FLUSH)));
    carries(out, receiver);
}

CASE(a_forced_close_leaves_the_peers_own_endpoint) {
    ucp_ep_h second = join(sender, receiver), second_back = join(receiver, sender);
    carries(second, receiver);
    carries(second_back, sender);
    finish(ucp_ep_close_nb(second, UCP_EP_CLOSE_MODE_FORCE));
    for (int turn = 0; turn < 10000; turn++)
        step();
    carries(second_back, sender);
    OK(finish(ucp_ep_close_nbx(second_back, &plain)));
}

LANEWAY_CASE(each_endpoint_has_its_own_stream_from_the_peers_endpoint_of_the_same_number) {
    ucp_ep_h second = join(sender, receiver), second_back = join(receiver, sender);
    OK(finish(ucp_stream_send_nbx(second, "second", 6, &plain)));
    OK(finish(ucp_stream_send_nbx(out, "first.", 6, &plain)));
    OK(finish(ucp_stream_recv_nbx(back, sink, 6, &(size_t){0}, &plain)));
    OK(finish(ucp_stream_recv_nbx(second_back, sink + 6, 6, &(size_t){0}, &plain)));
    CHECK(strcmp(sink, "first.second") == 0);
}

static ucp_conn_request_h asked;

static void on_request(ucp_conn_request_h request, void *unused) {
    (void)unused;
    asked = request;
}

static void on_failure(void *told, ucp_ep_h endpoint, ucs_status_t status) {
    (void)endpoint;
    CHECK(*(ucs_status_t *)told == UCS_OK);
    *(ucs_status_t *)told = status;
}

static ucp_ep_h make_watched(ucp_worker_h worker, ucp_ep_params_t params, ucs_status_t *told) {
    ucp_ep_h endpoint;
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_failure, told};
    OK(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

static ucp_ep_h dial(ucp_listener_h listener, ucs_status_t *told) {
    ucp_listener_attr_t about = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_query(listener, &about));
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr = {(struct sockaddr *)&about.sockaddr, sizeof(struct sockaddr_in)},
    };
    asked = NULL;
    ucp_ep_h endpoint = make_watched(sender, params, told);
    UNTIL(asked);
    return endpoint;
}

static ucp_listener_h listen_on_loopback(void) {
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&loopback, sizeof loopback},
        .conn_handler = {on_request, NULL},
    };
    ucp_listener_h listener;
    OK(ucp_listener_create(receiver, &params, &listener));
    return listener;
}

/* UCX's shared memory does not report failure, so it has no lane for this on its own. */
LANEWAY_CASE(a_listener_rejects_and_accepts_and_each_side_hears_of_the_end) {
    ucp_listener_h listener = listen_on_loopback();
    ucs_status_t rejected = UCS_OK, client_told = UCS_OK, server_told = UCS_OK;

    ucp_ep_h client = dial(listener, &rejected);
    OK(ucp_listener_reject(listener, asked));
    UNTIL(rejected == UCS_ERR_REJECTED);
    OK(finish(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)));

    client = dial(listener, &client_told);
    ucp_conn_request_attr_t about = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    OK(ucp_conn_request_query(asked, &about));
    CHECK(about.client_id == 42);
    ucp_ep_params_t accept = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = asked};
    ucp_ep_h server = make_watched(receiver, accept, &server_told);
    ucp_listener_destroy(listener);
    carries(client, receiver);
    carries(server, sender);

    void *unmatched = ucp_tag_send_nbx(server, source, LARGE, 2, &plain);
    OK(finish(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)));
    UNTIL(server_told != UCS_OK);
    CHECK(server_told == UCS_ERR_CONNECTION_RESET && client_told == UCS_OK);
    CHECK(ucp_request_is_completed(unmatched) && finish(unmatched) == UCS_ERR_CONNECTION_RESET);
    OK(finish(ucp_ep_close_nb(server, UCP_EP_CLOSE_MODE_FORCE)));
}

LANEWAY_CASE(a_connection_request_whose_endpoint_cannot_be_made_is_rejected) {
    ucs_status_t told = UCS_OK;
    ucp_ep_h client = dial(listen_on_loopback(), &told);
    ucp_ep_params_t accept = {
        .field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .conn_request = asked,
        .err_mode = (ucp_err_handling_mode_t)99,
    };
    CHECK(ucp_ep_create(receiver, &accept, &(ucp_ep_h){NULL}) == UCS_ERR_UNSUPPORTED);
    UNTIL(told == UCS_ERR_REJECTED);
    OK(finish(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)));
}

static ucp_worker_h helper;
static _Atomic int has_greeted;

static void *accept_and_greet(void *request) {
    static ucs_status_t told;
    ucp_ep_params_t accept = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    ucp_ep_h server = make_watched(helper, accept, &told);
    void *greeting = ucp_tag_send_sync_nbx(server, source, 8, 9, &plain);
    while (ucp_request_check_status(greeting) == UCS_INPROGRESS)
        ucp_worker_progress(helper);
    OK(ucp_request_check_status(greeting));
    ucp_request_free(greeting);
    has_greeted = 1;
    return NULL;
}

LANEWAY_CASE(another_thread_accepts_while_the_listeners_worker_is_busy) {
    ucp_listener_h listener = listen_on_loopback();
    for (int round = 0; round < 10; round++) {
        static ucs_status_t told;
        pthread_t thread;
        helper = make_worker(UCS_THREAD_MODE_SINGLE);
        has_greeted = 0;
        ucp_ep_h client = dial(listener, &told);
        void *greeting = ucp_tag_recv_nbx(sender, memset(sink + 8, 0, 8), 8, 9, EVERY_BIT, &plain);
        CHECK(pthread_create(&thread, NULL, accept_and_greet, asked) == 0);
        while (!has_greeted) {
            void *receive = ucp_tag_recv_nbx(receiver, sink, 8, 1, EVERY_BIT, &plain);
            OK(finish(ucp_tag_send_nbx(out, source, 8, 1, &plain)));
            OK(finish(receive));
        }
        CHECK(pthread_join(thread, NULL) == 0);
        OK(finish(greeting));
        CHECK(memcmp(sink + 8, source, 8) == 0);
        OK(finish(ucp_ep_close_nb(client, UCP_EP_CLOSE_MODE_FORCE)));
        ucp_worker_destroy(helper);
    }
    ucp_listener_destroy(listener);
}

static void fall_asleep(ucp_worker_h worker) {
    do
        ucp_worker_progress(worker);
    while (ucp_worker_arm(worker) != UCS_OK);
}

CASE(a_message_or_a_signal_wakes_an_armed_worker) {
    struct pollfd wanted = {.events = POLLIN};
    OK(ucp_worker_get_efd(receiver, &wanted.fd));
    void *receive = ucp_tag_recv_nbx(receiver, sink, 8, 1, EVERY_BIT, &plain);
    fall_asleep(receiver);
    CHECK(ucp_tag_send_nbx(out, source, 8, 1, &plain) == NULL);
    CHECK(poll(&wanted, 1, 10000) == 1);
    OK(finish(receive));

    fall_asleep(receiver);
    OK(ucp_worker_signal(receiver));
    /* The signal outlasts progress. */
    ucp_worker_progress(receiver);
    CHECK(poll(&wanted, 1, 10000) == 1);
    CHECK(ucp_worker_arm(receiver) == UCS_ERR_BUSY);
}

static ucp_worker_h shared;
static ucp_ep_h to_shared;

static void *exchange(void *tag) {
    for (uint64_t round = 0, echo = 0; round < 300; round++) {
        void *receive = ucp_tag_recv_nbx(shared, &echo, 8, (uintptr_t)tag, EVERY_BIT, &plain);
        void *both[] = {ucp_tag_send_sync_nbx(to_shared, &round, 8, (uintptr_t)tag, &plain), receive};
        for (int at = 0; at < 2; at++) {
            while (UCS_PTR_IS_PTR(both[at]) && ucp_request_check_status(both[at]) == UCS_INPROGRESS)
                ucp_worker_progress(shared);
            OK(finish(both[at]));
        }
        CHECK(echo == round);
    }
    return NULL;
}

CASE(four_threads_share_a_worker) {
    pthread_t threads[4];
    ucp_worker_attr_t about = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    shared = make_worker(UCS_THREAD_MODE_MULTI);
    to_shared = join(shared, shared);
    OK(ucp_worker_query(shared, &about));
    CHECK(about.thread_mode == UCS_THREAD_MODE_MULTI);
    for (uintptr_t at = 0; at < 4; at++)
        CHECK(pthread_create(&threads[at], NULL, exchange, (void *)at) == 0);
    for (int at = 0; at < 4; at++)
        CHECK(pthread_join(threads[at], NULL) == 0);
    ucp_ep_destroy(to_shared);
    ucp_worker_destroy(shared);
}

static void *sleep_until_done(void *request) {
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(shared))
            OK(ucp_worker_wait(shared));
    return NULL;
}

LANEWAY_CASE(a_sleeper_wakes_when_another_thread_ends_its_request) {
    pthread_t sleeper;
    shared = make_worker(UCS_THREAD_MODE_MULTI);
    void *receive = ucp_tag_recv_nbx(shared, sink, 8, 1, EVERY_BIT, &plain);
    CHECK(pthread_create(&sleeper, NULL, sleep_until_done, receive) == 0);
    usleep(50000);
    ucp_request_cancel(shared, receive);
    CHECK(pthread_join(sleeper, NULL) == 0 && finish(receive) == UCS_ERR_CANCELED);
    ucp_worker_destroy(shared);
}
