/* Callbacks and handlers keep the order of their causes. */
#include "rig.h"

static int completed, handled;

static void on_sent(void *request, ucs_status_t status, void *unused) {
    (void)request, (void)unused;
    OK(status);
    completed++;
}

static ucs_status_t answer_when_fetched(void *fetch, const void *header, size_t header_length, void *data,
                                        size_t length, const ucp_am_recv_param_t *about) {
    (void)header, (void)header_length, (void)about;
    *(void **)fetch = ucp_am_recv_data_nbx(receiver, data, sink, length, &plain);
    handled++;
    return UCS_INPROGRESS;
}

static ucs_status_t check_completed(void *answers, const void *header, size_t header_length, void *data, size_t length,
                                    const ucp_am_recv_param_t *about) {
    (void)header, (void)header_length, (void)data, (void)length, (void)about;
    CHECK(++*(int *)answers == completed);
    return UCS_OK;
}

/* MPICH frees a request in the handler of its answer, and touches it in the callback of its send. */
LANEWAY_CASE(a_send_calls_back_before_the_answer_to_it_is_handled) {
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS,
        .cb.send = on_sent,
        .flags = UCP_AM_SEND_FLAG_RNDV,
    };
    void *fetch = NULL;
    int answers = 0;
    handle(receiver, 1, answer_when_fetched, &fetch);
    handle(sender, 2, check_completed, &answers);
    for (int round = 1; round <= 50; round++) {
        void *question = ucp_am_send_nbx(out, 1, NULL, 0, source, LARGE / 2, &params);
        CHECK(UCS_PTR_IS_PTR(question));
        UNTIL(handled == round);
        /* The sender stays away for as long as it can, so that it finds the end and the answer together. */
        for (int turn = 0; UCS_PTR_IS_PTR(fetch) && !ucp_request_is_completed(fetch); turn++) {
            ucp_worker_progress(receiver);
            if (turn % 100 == 99 && !ucp_request_is_completed(fetch))
                ucp_worker_progress(sender);
        }
        OK(finish(fetch));
        OK(finish(ucp_am_send_nbx(back, 2, NULL, 0, NULL, 0, &plain)));
        UNTIL(answers == round);
        OK(finish(question));
    }
}

static ucs_status_t check_number(void *unused, const void *header, size_t header_length, void *data, size_t length,
                                 const ucp_am_recv_param_t *about) {
    (void)unused, (void)data, (void)length, (void)about;
    CHECK(header_length == sizeof handled && memcmp(header, &handled, sizeof handled) == 0);
    handled++;
    return UCS_OK;
}

LANEWAY_CASE(any_number_of_messages_wait_for_their_handlers_and_keep_their_order) {
    int number = 0;
    for (; number < 5000; number++)
        OK(finish(ucp_am_send_nbx(out, 1 + number % 2, &number, sizeof number, source, 8, &plain)));
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
    for (unsigned id = 1; id <= 2; id++)
        handle(receiver, id, check_number, NULL);
    OK(finish(ucp_am_send_nbx(out, 2, &number, sizeof number, source, 8, &plain)));
    UNTIL(handled == 5001);
}

static void on_fetched(void *request, ucs_status_t status, size_t length, void *unused) {
    (void)request, (void)unused;
    CHECK(status == UCS_OK && length == 8);
    completed++;
}

static ucs_status_t fetch_with_callback(void *fetch, const void *header, size_t header_length, void *data,
                                        size_t length, const ucp_am_recv_param_t *about) {
    (void)header, (void)header_length, (void)about;
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv_am = on_fetched,
    };
    *(void **)fetch = ucp_am_recv_data_nbx(receiver, data, sink, length, &params);
    CHECK(UCS_PTR_IS_PTR(*(void **)fetch) && completed == 0);
    return UCS_INPROGRESS;
}

/* UCXX would complete its own request twice. */
LANEWAY_CASE(the_fetch_of_a_payload_calls_back_only_after_it_has_returned) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV};
    void *fetch = NULL;
    handle(receiver, 1, fetch_with_callback, &fetch);
    OK(finish(ucp_am_send_nbx(out, 1, NULL, 0, source, 8, &params)));
    UNTIL(completed == 1);
    OK(finish(fetch));
}

CASE(a_stream_keeps_its_order_between_the_two_ways_to_read_it) {
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    ucp_stream_poll_ep_t readable;
    size_t taken = 0, length;
    void *write = ucp_stream_send_nbx(out, source, LARGE, &plain);
    UNTIL(ucp_stream_worker_poll(receiver, &readable, 1, 0) == 1);
    void *data = ucp_stream_recv_data_nb(back, &length);
    if (data) {
        memcpy(sink, data, taken = length);
        ucp_stream_data_release(back, data);
    }
    if (taken < LARGE)
        OK(finish(ucp_stream_recv_nbx(back, sink + taken, LARGE - taken, &length, &all)));
    OK(finish(write));
    CHECK(memcmp(sink, source, LARGE) == 0);
}

/* Arming polls for a while after traffic, and runs no handler. */
LANEWAY_CASE(a_receive_with_no_callback_ends_after_the_handlers_of_earlier_messages) {
    handle(receiver, 1, check_number, NULL);
    for (int number = 0; number < 20; number++) {
        void *receive = ucp_tag_recv_nbx(receiver, sink, 8, 7, EVERY_BIT, &plain);
        OK(finish(ucp_am_send_nbx(out, 1, &number, sizeof number, NULL, 0, &plain)));
        OK(finish(ucp_tag_send_nbx(out, source, 8, 7, &plain)));
        ucp_worker_arm(receiver);
        OK(finish(receive));
        CHECK(handled == number + 1);
    }
}
