/* What ends on UCX without the peer's help, which clients count on. */
#include "rig.h"

static ucs_status_t check_whole(void *count, const void *header, size_t header_length, void *data, size_t length,
                                const ucp_am_recv_param_t *about) {
    (void)header, (void)header_length;
    CHECK(!(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && length == 4096 && memcmp(data, source, length) == 0);
    ++*(int *)count;
    return UCS_OK;
}

/* MPI_Finalize closes so. UCX leaks the send's request, which the rig does not allow. */
LANEWAY_CASE(a_close_does_not_wait_for_a_send_that_nobody_receives) {
    ucp_ep_h second = join(sender, receiver);
    void *unmatched = ucp_tag_send_nbx(second, source, LARGE, 1, &plain);
    OK(finish(ucp_ep_close_nbx(second, &plain)));
    ucp_request_free(unmatched);
}

/* The receiver stands for a peer that hangs. */
LANEWAY_CASE(nothing_waits_for_the_peer_after_a_forced_close) {
    ucp_worker_h own = make_worker(UCS_THREAD_MODE_SINGLE);
    ucp_ep_h endpoint = join(own, receiver);
    void *request = ucp_ep_flush_nbx(endpoint, &plain);
    UNTIL((ucp_worker_progress(own), !request || ucp_request_is_completed(request)));
    OK(finish(request));
    for (int at = 0; at < 5000; at++)
        if ((request = ucp_tag_send_nbx(endpoint, source, 4096, 1, &plain)))
            ucp_request_free(request);
    if ((request = ucp_ep_close_nb(endpoint, UCP_EP_CLOSE_MODE_FORCE)))
        ucp_request_free(request);
    CHECK(ucp_worker_flush_nbx(own, &plain) == NULL);
    ucp_worker_destroy(own);
}

CASE(a_long_message_for_a_handler_that_was_removed_does_not_hold_its_sender) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV};
    handle(receiver, 1, check_whole, NULL);
    handle(receiver, 1, NULL, NULL);
    CHECK(finish(ucp_am_send_nbx(out, 1, NULL, 0, source, LARGE, &params)) != UCS_OK);
}

CASE(a_long_write_ends_without_a_reader) {
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    OK(finish(ucp_stream_send_nbx(out, source, LARGE, &plain)));
    OK(finish(ucp_stream_recv_nbx(back, sink, LARGE, &(size_t){0}, &all)));
    CHECK(memcmp(sink, source, LARGE) == 0);
}

LANEWAY_CASE(a_first_short_send_ends_though_the_peer_has_never_made_progress) {
    ucp_worker_h absent = make_worker(UCS_THREAD_MODE_SINGLE);
    ucp_ep_h endpoint = join(sender, absent);
    OK(finish(ucp_tag_send_nbx(endpoint, source, 8, 1, &plain)));
    void *receive = ucp_tag_recv_nbx(absent, sink, 8, 1, EVERY_BIT, &plain);
    UNTIL((ucp_worker_progress(absent), ucp_request_is_completed(receive)));
    CHECK(finish(receive) == UCS_OK && memcmp(sink, source, 8) == 0);
    OK(finish(ucp_ep_close_nb(endpoint, UCP_EP_CLOSE_MODE_FORCE)));
    ucp_worker_destroy(absent);
}

/* This is more than the default of unexpected_limit. The suite checks that it is said once. */
CASE(blocking_sends_end_however_many_are_unexpected) {
    enum { COUNT = 70000, LENGTH = 4096 };
    int handled = 0;
    for (int at = 0; at < COUNT; at++)
        OK(finish(ucp_tag_send_nbx(out, source + at, LENGTH, 1, &plain)));
    handle(receiver, 1, check_whole, &handled);
    OK(finish(ucp_am_send_nbx(out, 1, NULL, 0, source, LENGTH, &plain)));
    UNTIL(handled == 1);
    for (int at = 0; at < COUNT; at++) {
        OK(finish(ucp_tag_recv_nbx(receiver, sink, LENGTH, 1, EVERY_BIT, &plain)));
        CHECK(memcmp(sink, source + at, LENGTH) == 0);
    }
}

LANEWAY_CASE(a_limit_that_the_operator_has_set_holds_and_short_active_messages_stay_whole) {
    enum { COUNT = 2000, LENGTH = 4096 };
    static void *sends[COUNT];
    int ended = 0, handled = 0;
    take_down();
    CHECK(setenv("LANEWAY_UNEXPECTED_LIMIT", "1MiB", 1) == 0);
    set_up();
    for (int at = 0; at < COUNT; at++)
        sends[at] = ucp_tag_send_nbx(out, source + at, LENGTH, 1, &plain);
    handle(receiver, 1, check_whole, &handled);
    OK(finish(ucp_am_send_nbx(out, 1, NULL, 0, source, LENGTH, &plain)));
    UNTIL(handled == 1);
    for (int at = 0; at < COUNT; at++)
        ended += !sends[at] || ucp_request_is_completed(sends[at]);
    CHECK(0 < ended && ended * LENGTH <= LARGE);
    for (int at = 0; at < COUNT; at++) {
        OK(finish(ucp_tag_recv_nbx(receiver, sink, LENGTH, 1, EVERY_BIT, &plain)));
        CHECK(finish(sends[at]) == UCS_OK && memcmp(sink, source + at, LENGTH) == 0);
    }
}
