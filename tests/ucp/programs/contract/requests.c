/* What clients expect of requests and tags, and no header says. */
#include "rig.h"

static int callbacks;

static void on_sent(void *request, ucs_status_t status) {
    (void)request;
    OK(status);
    callbacks++;
}

static void on_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    struct area *area = request;
    area->calls++;
    area->status = status;
    if (status != UCS_ERR_CANCELED)
        area->info = *info;
}

/* Sends a message, and waits until the receiver has it. */
static void deliver(ucp_tag_t tag, size_t length) {
    ucp_tag_recv_info_t info;
    OK(finish(ucp_tag_send_nbx(out, source, length, tag, &plain)));
    UNTIL(ucp_tag_probe_nb(receiver, tag, EVERY_BIT, 0, &info));
    CHECK(info.sender_tag == tag && info.length == length);
}

static struct area *receive(ucp_tag_t tag, size_t length) {
    struct area *area = ucp_tag_recv_nb(receiver, sink, length, BYTES, tag, EVERY_BIT, on_received);
    CHECK(UCS_PTR_IS_PTR(area));
    return area;
}

CASE(an_area_is_set_up_once_and_survives_reuse) {
    struct area *first = receive(1, 8);
    CHECK(first->mark == FRESH);
    first->mark = 7;
    ucp_request_cancel(receiver, first);
    CHECK(first->calls == 1 && first->status == UCS_ERR_CANCELED);
    ucp_request_free(first);

    int before = inits;
    struct area *second = receive(1, 8);
    CHECK(second == first && second->mark == 7 && inits == before);
    ucp_request_cancel(receiver, second);
    CHECK(finish(second) == UCS_ERR_CANCELED);
}

CASE(releasing_keeps_the_callback_and_freeing_drops_it) {
    ucp_request_free(ucp_tag_send_nb(out, source, LARGE, BYTES, 1, on_sent));
    ucp_request_release(ucp_tag_send_nb(out, source, LARGE, BYTES, 2, on_sent));
    for (ucp_tag_t tag = 1; tag <= 2; tag++) {
        memset(sink, 0, LARGE);
        OK(finish(receive(tag, LARGE)));
        CHECK(memcmp(sink, source, LARGE) == 0);
    }
    UNTIL(callbacks > 0);
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
    CHECK(callbacks == 1);
}

CASE(a_short_send_ends_at_once_with_no_callback) {
    CHECK(ucp_tag_send_nb(out, source, 8, BYTES, 1, on_sent) == NULL);
    OK(finish(receive(1, 8)));
    CHECK(callbacks == 0);
}

static void count_in(void *request, ucs_status_t status, void *counter) {
    (void)request;
    OK(status);
    ++*(int *)counter;
}

LANEWAY_CASE(a_send_that_must_have_a_request_calls_back_only_later) {
    int calls = 0;
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.send = count_in,
        .user_data = &calls,
    };
    void *request = ucp_tag_send_nbx(out, source, 8, 1, &params);
    CHECK(UCS_PTR_IS_PTR(request) && calls == 0);
    OK(finish(request));
    CHECK(calls == 1);
}

CASE(a_receive_of_a_waiting_message_calls_back_within_its_call_or_not_at_all) {
    deliver(1, 8);
    struct area *area = receive(1, 64);
    CHECK(area->calls == 1 && area->info.sender_tag == 1 && area->info.length == 8);
    ucp_request_free(area);

    deliver(2, 5);
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.tag_info = &info};
    CHECK(ucp_tag_recv_nbx(receiver, sink, 64, 0, 0, &params) == NULL);
    CHECK(info.sender_tag == 2 && info.length == 5);
}

CASE(a_request_on_the_stack_is_filled_even_if_the_receive_ends_at_once) {
    ucp_context_attr_t about = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &about));
    uint64_t words[128];
    CHECK(about.request_size % 8 == 0 && about.request_size <= sizeof words);
    char *room = memset(words, 0xff, sizeof words);
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = room + about.request_size};
    ucp_tag_recv_info_t info;

    deliver(3, 6);
    (void)ucp_tag_recv_nbx(receiver, sink, 64, 3, EVERY_BIT, &params);
    OK(ucp_request_test(params.request, &info));
    CHECK(info.sender_tag == 3 && info.length == 6);

    OK(ucp_tag_recv_nbr(receiver, sink, 64, BYTES, 4, EVERY_BIT, params.request));
    CHECK(!ucp_request_is_completed(params.request));
    OK(finish(ucp_tag_send_nbx(out, source, 9, 4, &plain)));
    UNTIL(ucp_tag_recv_request_test(params.request, &info) == UCS_OK);
    CHECK(info.sender_tag == 4 && info.length == 9);
}

CASE(a_truncated_receive_tells_the_tag_and_the_whole_length) {
    for (size_t length = 16; length <= LARGE; length <<= 16) {
        struct area *area = receive(5, 8);
        OK(finish(ucp_tag_send_nbx(out, source, length, 5, &plain)));
        UNTIL(ucp_request_is_completed(area));
        CHECK(area->status == UCS_ERR_MESSAGE_TRUNCATED && area->info.sender_tag == 5 && area->info.length == length);
        ucp_request_free(area);
    }
}

CASE(cancelling_leaves_sends_and_matched_receives_alone) {
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_nbx(out, source, LARGE, 6, &plain);
    ucp_request_cancel(sender, send);
    UNTIL(ucp_tag_probe_nb(receiver, 6, EVERY_BIT, 0, &info));
    struct area *area = receive(6, LARGE);
    ucp_request_cancel(receiver, area);
    OK(finish(area));
    OK(finish(send));
    CHECK(memcmp(sink, source, LARGE) == 0);
}

static void receive_again(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    OK(status);
    CHECK(info->sender_tag == (ucp_tag_t)callbacks);
    ucp_request_free(request);
    if (++callbacks < 300)
        ucp_tag_recv_nb(receiver, sink, 8, BYTES, 0, 0, receive_again);
}

CASE(a_callback_may_free_its_request_and_post_the_next) {
    ucp_tag_recv_nb(receiver, sink, 8, BYTES, 0, 0, receive_again);
    for (ucp_tag_t tag = 0; tag < 300; tag++)
        OK(finish(ucp_tag_send_nbx(out, source, 8, tag, &plain)));
    UNTIL(callbacks == 300);
}

CASE(a_probe_that_removes_hides_the_message_from_receives) {
    ucp_tag_recv_info_t info;
    deliver(0x1200, 8);
    ucp_tag_message_h message = ucp_tag_probe_nb(receiver, 0x1234, 0xff00, 1, &info);
    CHECK(message && info.sender_tag == 0x1200 && !ucp_tag_probe_nb(receiver, 0, 0, 0, &info));
    OK(finish(ucp_tag_msg_recv_nb(receiver, sink, 8, BYTES, message, on_received)));
    CHECK(memcmp(sink, source, 8) == 0);
}

LANEWAY_CASE(bad_arguments_are_refused_and_the_endpoint_still_works) {
    ucp_dt_iov_t endless[] = {{source, SIZE_MAX / 2 + 1}, {source, SIZE_MAX / 2 + 1}};
    CHECK(finish(ucp_tag_send_nbx(NULL, source, 8, 1, &plain)) == UCS_ERR_INVALID_PARAM);
    CHECK(finish(ucp_tag_send_nbx(out, NULL, 8, 1, &plain)) == UCS_ERR_INVALID_PARAM);
    CHECK(finish(ucp_tag_send_nb(out, source, SIZE_MAX / 2, ucp_dt_make_contig(8), 1, NULL)) == UCS_ERR_INVALID_PARAM);
    CHECK(finish(ucp_tag_send_nb(out, endless, 2, ucp_dt_make_iov(), 1, NULL)) == UCS_ERR_INVALID_PARAM);
    CHECK(finish(ucp_tag_send_nb(out, source, 1, UCP_DATATYPE_STRIDED, 1, NULL)) == UCS_ERR_UNSUPPORTED);
    CHECK(finish(ucp_am_send_nbx(out, 1 << 16, NULL, 0, source, 8, &plain)) == UCS_ERR_INVALID_PARAM);

    ucp_ep_h endpoint;
    ucp_ep_params_t foreign = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)source};
    CHECK(ucp_ep_create(sender, &foreign, &endpoint) == UCS_ERR_INVALID_ADDR);
    deliver(1, 8);
}

LANEWAY_CASE(a_flush_fails_if_a_send_was_freed_between_its_failure_and_its_report) {
    ucp_request_param_t later = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    static char too_long[2 * LARGE];
    void *send = ucp_am_send_nbx(out, 1, too_long, sizeof too_long, NULL, 0, &later);
    CHECK(UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS);
    ucp_request_free(send);
    CHECK(finish(ucp_ep_flush_nbx(out, &plain)) != UCS_OK);
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
}

static void reuse_and_look(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    OK(status);
    ucp_request_free(request);
    void *next = receive(2, 4);
    CHECK(info->sender_tag == 1 && info->length == 8);
    ucp_request_cancel(receiver, next);
    ucp_request_free(next);
    callbacks++;
}

LANEWAY_CASE(a_callbacks_information_outlasts_its_request) {
    ucp_tag_recv_nb(receiver, sink, 8, BYTES, 1, EVERY_BIT, reuse_and_look);
    OK(finish(ucp_tag_send_nbx(out, source, 8, 1, &plain)));
    UNTIL(callbacks == 1);
}

LANEWAY_CASE(destroying_a_worker_leaves_the_requests_that_its_client_brought_alone) {
    enum { ROOM = 4096 };
    static _Alignas(16) char brought[2 * ROOM], gone[2 * ROOM];
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attributes));
    CHECK(attributes.request_size <= ROOM / 2);
    ucp_worker_h worker = make_worker(UCS_THREAD_MODE_SINGLE);
    CHECK(ucp_tag_send_nbr(join(worker, receiver), source, LARGE, BYTES, 1, brought + ROOM / 2) == UCS_INPROGRESS);
    OK(ucp_tag_recv_nbr(worker, sink, 8, BYTES, 2, EVERY_BIT, brought + 3 * ROOM / 2));
    memset(brought, 0xee, sizeof brought);
    memset(gone, 0xee, sizeof gone);
    ucp_worker_destroy(worker);
    CHECK(memcmp(brought, gone, sizeof gone) == 0);
}
