/* Active messages and streams. */
#include "rig.h"

static int arrived;
static void *kept[3];
static size_t lengths[3];
static uint64_t attributes[3];
static ucp_ep_h reply_to;

static void set_handler(ucp_worker_h worker, ucp_am_recv_callback_t callback, uint32_t flags) {
    ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = 9,
        .cb = callback,
        .flags = flags | UCP_AM_FLAG_WHOLE_MSG,
    };
    OK(ucp_worker_set_am_recv_handler(worker, &params));
}

static void *send_active(ucp_ep_h to, size_t length, uint32_t flags) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    return ucp_am_send_nbx(to, 9, "head", 4, source, length, &params);
}

static ucs_status_t keep(void *unused, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *about) {
    (void)unused;
    CHECK(arrived < 3 && header_length == 4 && memcmp(header, "head", 4) == 0);
    kept[arrived] = data;
    lengths[arrived] = length;
    attributes[arrived++] = about->recv_attr;
    if (about->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)
        reply_to = about->reply_ep;
    return UCS_INPROGRESS;
}

CASE(eager_messages_arrive_whole_and_in_order_and_can_be_kept) {
    size_t sent[] = {8, LARGE, 100};
    void *requests[3];
    set_handler(receiver, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    for (int at = 0; at < 3; at++)
        requests[at] = send_active(out, sent[at], UCP_AM_SEND_FLAG_EAGER);
    UNTIL(arrived == 3);
    for (int at = 0; at < 3; at++) {
        OK(finish(requests[at]));
        CHECK(attributes[at] == UCP_AM_RECV_ATTR_FLAG_DATA && lengths[at] == sent[at]);
        CHECK(memcmp(kept[at], source, sent[at]) == 0);
    }
    OK(finish(ucp_am_recv_data_nbx(receiver, kept[2], sink, 200, &plain)));
    CHECK(memcmp(sink, source, 100) == 0 && sink[100] == 0);
    ucp_am_data_release(receiver, kept[1]);
    ucp_am_data_release(receiver, kept[0]);
}

CASE(a_rendezvous_payload_is_fetched_later_or_given_up) {
    set_handler(receiver, keep, 0);
    void *requests[] = {send_active(out, 8, UCP_AM_SEND_FLAG_RNDV), send_active(out, LARGE, UCP_AM_SEND_FLAG_RNDV),
                        send_active(out, LARGE, UCP_AM_SEND_FLAG_RNDV)};
    UNTIL(arrived == 3);
    ucp_am_data_release(receiver, kept[2]);
    for (int at = 0; at < 2; at++) {
        CHECK(attributes[at] == UCP_AM_RECV_ATTR_FLAG_RNDV);
        OK(finish(ucp_am_recv_data_nbx(receiver, kept[at], sink, lengths[at], &plain)));
        CHECK(memcmp(sink, source, lengths[at]) == 0);
    }
    for (int at = 0; at < 3; at++)
        OK(finish(requests[at]));
}

static ucs_status_t fetch_within(void *unused, const void *header, size_t header_length, void *data, size_t length,
                                 const ucp_am_recv_param_t *about) {
    (void)unused, (void)header, (void)header_length, (void)about;
    kept[arrived] = ucp_am_recv_data_nbx(receiver, data, sink, length, &plain);
    return arrived++ ? UCS_OK : UCS_INPROGRESS;
}

CASE(a_handler_may_fetch_the_payload_whatever_it_returns) {
    set_handler(receiver, fetch_within, 0);
    for (int at = 0; at < 2; at++) {
        memset(sink, 0, LARGE);
        OK(finish(send_active(out, LARGE, UCP_AM_SEND_FLAG_RNDV)));
        UNTIL(arrived > at);
        OK(finish(kept[at]));
        CHECK(memcmp(sink, source, LARGE) == 0);
    }
}

static ucs_status_t turn_down(void *unused, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *about) {
    (void)unused, (void)header, (void)header_length, (void)data, (void)length;
    CHECK(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
    return UCS_ERR_NO_MEMORY;
}

CASE(a_handlers_error_fails_the_send_of_a_rendezvous_payload) {
    set_handler(receiver, turn_down, 0);
    CHECK(finish(send_active(out, LARGE, UCP_AM_SEND_FLAG_RNDV)) != UCS_OK);
}

CASE(a_reply_endpoint_leads_back) {
    set_handler(receiver, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    set_handler(sender, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    OK(finish(send_active(out, 8, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(arrived == 1);
    OK(finish(send_active(reply_to, 9, 0)));
    UNTIL(arrived == 2);
    CHECK(lengths[1] == 9);
    ucp_am_data_release(receiver, kept[0]);
    ucp_am_data_release(sender, kept[1]);
}

/* UCXX matches active messages by it. */
LANEWAY_CASE(the_reply_endpoint_is_the_clients_own_of_the_same_number) {
    ucp_ep_h from[] = {out, join(sender, receiver)}, own[] = {back, join(receiver, sender)};
    set_handler(receiver, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    for (int at = 0; at < 2; at++) {
        OK(finish(send_active(from[at], 8, UCP_AM_SEND_FLAG_REPLY)));
        UNTIL(arrived > at);
        CHECK(reply_to == own[at]);
        ucp_am_data_release(receiver, kept[at]);
    }
}

LANEWAY_CASE(a_message_waits_for_its_handler_to_be_set) {
    OK(finish(send_active(out, 8, 0)));
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
    set_handler(receiver, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    OK(finish(send_active(out, 9, 0)));
    UNTIL(arrived == 2);
    CHECK(lengths[0] == 8 && lengths[1] == 9);
    ucp_am_data_release(receiver, kept[0]);
    ucp_am_data_release(receiver, kept[1]);
}

static ucs_status_t check_old(void *unused, void *data, size_t length, ucp_ep_h reply, unsigned flags) {
    (void)unused, (void)reply, (void)flags;
    CHECK(memcmp(data, source, length) == 0);
    lengths[arrived++] = length;
    return UCS_OK;
}

static void ignore(void *request, ucs_status_t status) { (void)request, (void)status; }

CASE(an_old_handler_gets_whole_messages_in_order) {
    OK(ucp_worker_set_am_handler(receiver, 9, check_old, NULL, UCP_AM_FLAG_WHOLE_MSG));
    void *first = ucp_am_send_nb(out, 9, source, LARGE, BYTES, ignore, 0);
    OK(finish(ucp_am_send_nb(out, 9, source, 8, BYTES, ignore, 0)));
    OK(finish(first));
    UNTIL(arrived == 2);
    CHECK(lengths[0] == LARGE && lengths[1] == 8);
}

CASE(a_stream_is_polled_and_handed_out_in_order) {
    ucp_stream_poll_ep_t readable;
    size_t total = 0, length;
    CHECK(ucp_stream_worker_poll(receiver, &readable, 1, 0) == 0 && !ucp_stream_recv_data_nb(back, &length));
    OK(finish(ucp_stream_send_nbx(out, source, 10, &plain)));
    void *rest = ucp_stream_send_nbx(out, source + 10, LARGE - 10, &plain);
    UNTIL(ucp_stream_worker_poll(receiver, &readable, 1, 0) == 1);
    CHECK(readable.ep == back);
    while (total < LARGE) {
        void *data;
        UNTIL(data = ucp_stream_recv_data_nb(back, &length));
        CHECK(UCS_PTR_IS_PTR(data) && memcmp(data, source + total, length) == 0);
        total += length;
        ucp_stream_data_release(back, data);
    }
    OK(finish(rest));
}

static void ignore_length(void *request, ucs_status_t status, size_t length) {
    (void)request, (void)status, (void)length;
}

static size_t read_stream(char *into, size_t count, size_t size, unsigned flags) {
    size_t length = 0;
    void *request = ucp_stream_recv_nb(back, into, count, ucp_dt_make_contig(size), ignore_length, &length, flags);
    UNTIL(!request || ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
    OK(finish(request));
    return length;
}

LANEWAY_CASE(a_stream_receive_ends_on_a_whole_element_or_when_full) {
    OK(finish(ucp_stream_send_nbx(out, source, 7, &plain)));
    CHECK(read_stream(sink, 100, 4, 0) == 4);
    void *rest = ucp_stream_send_nbx(out, source + 7, LARGE - 7, &plain);
    CHECK(read_stream(sink + 4, LARGE - 4, 1, UCP_STREAM_RECV_FLAG_WAITALL) == LARGE - 4);
    CHECK(memcmp(sink, source, LARGE) == 0);
    OK(finish(rest));
}
