/* The behaviour of each function of liblaneway, on the one transport that LANEWAY_TRANSPORTS names. */
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "rig.h"

enum { LARGE = 1 << 20 };
static unsigned char sent[LARGE], got[LARGE];
static const size_t sizes[] = {0, 8, 70000, LARGE};
static laneway_request sending, receiving;
static const char *transport;

#define EACH_SIZE(size) for (size_t at_ = 0, size; at_ < 4 && (size = sizes[at_], memset(got, 0, LARGE)); at_++)
#define ARRIVED(length) REQUIRE(memcmp(got, sent, length) == 0)
#define IS_PEER(endpoint, side) REQUIRE(memcmp(&(endpoint), &(side).peer, sizeof(laneway_endpoint)) == 0)

static void post_send(uint64_t tag, size_t size, const laneway_options *options) {
    SUCCEEDS(laneway_send(near.worker, near.peer, tag, sent, size, options, &sending));
}

static void post_receive(uint64_t tag, size_t size, const laneway_options *options) {
    SUCCEEDS(laneway_receive(far.worker, far.peer, tag, LANEWAY_WHOLE_TAG, got, size, options, &receiving));
}

static void finish_both(void) {
    SUCCEEDS(finish(far, receiving).status);
    SUCCEEDS(finish(near, sending).status);
}

static void tags_match_by_mask_and_say_who_sent_them(void) {
    EACH_SIZE(size) {
        SUCCEEDS(laneway_receive(far.worker, LANEWAY_ANYONE, 0x100, 0xf00, got, LARGE, NULL, &receiving));
        post_send(0x123, size, LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_HOST_MEMORY));
        laneway_outcome outcome = finish(far, receiving);
        REQUIRE(outcome.status == LANEWAY_OK && outcome.length == size && outcome.value == 0x123);
        IS_PEER(outcome.source, far);
        ARRIVED(size);
        SUCCEEDS(finish(near, sending).status);
        INVALID(laneway_wait(far.worker, receiving, NULL), "may have ended");
    }
    post_receive(1, 4, NULL);
    post_send(1, 8, NULL);
    REQUIRE(sending == LANEWAY_NO_REQUEST || strcmp(transport, "mm") != 0);
    SUCCEEDS(finish(near, sending).status);
    FAILS(finish(far, receiving).status, LANEWAY_ERROR_TRUNCATED, "8 bytes");
}

static void a_synchronous_send_waits_for_its_claim(void) {
    laneway_message message;
    REQUIRE(laneway_probe(far.worker, far.peer, 5, LANEWAY_WHOLE_TAG, &message) == LANEWAY_PENDING);
    post_send(5, 8, LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_SYNCHRONOUS));
    UNTIL(laneway_probe(far.worker, far.peer, 0, 0, &message) == LANEWAY_OK);
    REQUIRE(message.tag == 5 && message.length == 8 && laneway_test(near.worker, sending, NULL) == LANEWAY_PENDING);
    SUCCEEDS(laneway_claim(far.worker, LANEWAY_ANYONE, 0, 0, &message));
    INVALID(laneway_receive_message(far.worker, message.id, NULL, 8, NULL, &receiving), "null");
    SUCCEEDS(laneway_receive_message(far.worker, message.id, got, 8, NULL, &receiving));
    finish_both();
    ARRIVED(8);
    INVALID(laneway_discard(far.worker, message.id), "names nothing");

    post_send(6, LARGE, NULL);
    UNTIL(laneway_claim(far.worker, far.peer, 0, 0, &message) == LANEWAY_OK);
    SUCCEEDS(laneway_discard(far.worker, message.id));
    SUCCEEDS(finish(near, sending).status);
}

static int32_t pack(void *state, size_t offset, void *into, size_t length) {
    INVALID(laneway_progress(near.worker), "must not call");
    memcpy(into, sent + offset, length);
    return state ? 0 : 42;
}

static int32_t unpack(void *state, size_t offset, const void *from, size_t length) {
    memcpy((char *)state + offset, from, length);
    return 0;
}

static void lists_and_datatypes_are_buffers(void) {
    const laneway_options *list = LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_LIST);
    const laneway_options *typed = LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_DATATYPE);
    EACH_SIZE(size) {
        laneway_datatype datatype = {pack, unpack, got};
        laneway_span from[] = {{sent, size / 3}, {NULL, 0}, {sent + size / 3, size - size / 3}};
        SUCCEEDS(laneway_send(near.worker, near.peer, 1, from, 3, list, &sending));
        memset(from, 0, sizeof from);
        SUCCEEDS(laneway_receive(far.worker, far.peer, 0, 0, &datatype, size, typed, &receiving));
        finish_both();
        ARRIVED(size);

        memset(got, 0, size);
        laneway_span into[] = {{got, size / 2}, {got + size / 2, size / 2}};
        SUCCEEDS(laneway_send(near.worker, near.peer, 1, &datatype, size, typed, &sending));
        SUCCEEDS(laneway_receive(far.worker, far.peer, 0, 0, into, 2, list, &receiving));
        finish_both();
        ARRIVED(size);
    }
    laneway_datatype failing = {pack, NULL, NULL};
    INVALID(laneway_receive(far.worker, far.peer, 0, 0, &failing, 8, typed, &receiving), "`data->unpack` is null");
    SUCCEEDS(laneway_send(near.worker, near.peer, 1, &failing, 8, typed, &sending));
    FAILS(finish(near, sending).status, LANEWAY_ERROR_FAILED, "answered 42");
}

static int32_t keep(laneway_worker *worker, const laneway_message *message, void *kept) {
    INVALID(laneway_worker_close(worker), "cannot close");
    *(laneway_message *)kept = *message;
    return 1;
}

static int32_t ignore(laneway_worker *worker, const laneway_message *message, void *kept) {
    return !keep(worker, message, kept);
}

static void a_handler_keeps_or_discards_its_message(void) {
    static laneway_message kept;
    SUCCEEDS(laneway_set_handler(far.worker, 9, keep, &kept));
    EACH_SIZE(size) {
        kept.id = 0;
        SUCCEEDS(laneway_send_active(near.worker, near.peer, 9, "head", 4, sent, size, NULL, &sending));
        UNTIL(kept.id);
        REQUIRE(kept.tag == 9 && kept.length == size && kept.header.length == 4 && !memcmp(kept.header.data, "head", 4));
        REQUIRE(kept.payload ? memcmp(kept.payload, sent, size) == 0 : size > 8);
        IS_PEER(kept.source, far);
        SUCCEEDS(laneway_receive_message(far.worker, kept.id, got, size, NULL, &receiving));
        finish_both();
        ARRIVED(size);
    }
    kept.id = 0;
    SUCCEEDS(laneway_remove_handler(far.worker, 9));
    SUCCEEDS(laneway_send_active(near.worker, near.peer, 9, NULL, 0, sent, 8, NULL, &sending));
    SUCCEEDS(laneway_flush(near.worker, near.peer, NULL, &sending));
    REQUIRE(finish(near, sending).status == LANEWAY_OK && !kept.id);
    SUCCEEDS(laneway_set_handler(far.worker, 9, ignore, &kept));
    UNTIL(kept.id);
    INVALID(laneway_discard(far.worker, kept.id), "names nothing");
}

static void a_stream_is_read_in_any_parts_until_its_end(void) {
    SUCCEEDS(laneway_write(near.worker, near.peer, sent, 10, NULL, &sending));
    SUCCEEDS(laneway_detach(near.worker, sending));
    SUCCEEDS(laneway_read(far.worker, far.peer, got, LARGE, NULL, &receiving));
    REQUIRE(finish(far, receiving).length == 10);
    const laneway_options *exact = LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_EXACT);
    SUCCEEDS(laneway_read(far.worker, far.peer, got + 10, LARGE - 10, exact, &receiving));
    SUCCEEDS(laneway_write(near.worker, near.peer, sent + 10, 10, NULL, &sending));
    SUCCEEDS(finish(near, sending).status);
    SUCCEEDS(laneway_write(near.worker, near.peer, sent + 20, LARGE - 20, NULL, &sending));
    finish_both();
    ARRIVED(LARGE);

    SUCCEEDS(laneway_endpoint_close(near.worker, near.peer, NULL, &sending));
    SUCCEEDS(laneway_read(far.worker, far.peer, got, 1, NULL, &receiving));
    REQUIRE(finish(far, receiving).status == LANEWAY_ERROR_PEER_CLOSED && finish(near, sending).status == LANEWAY_OK);
    post_send(1, 8, NULL);
    REQUIRE(finish(near, sending).status == LANEWAY_ERROR_CLOSED);
}

static void access_region(laneway_region *region, unsigned char *memory) {
    laneway_bytes key;
    laneway_span whole;
    laneway_remote *remote;
    SUCCEEDS(laneway_region_key(region, &key));
    FAILS(laneway_remote_open(near.context, key.data, key.length - 1, &whole, &remote), LANEWAY_ERROR_MALFORMED, "key");
    SUCCEEDS(laneway_remote_open(near.context, key.data, key.length, &whole, &remote));
    REQUIRE(whole.length == LARGE);
    EACH_SIZE(size) {
        SUCCEEDS(laneway_put(near.worker, near.peer, remote, LARGE - size, sent, size, NULL, &sending));
        SUCCEEDS(laneway_fence(near.worker, near.peer));
        SUCCEEDS(laneway_get(near.worker, near.peer, remote, LARGE - size, got, size, NULL, &receiving));
        REQUIRE(finish(near, receiving).length == size && finish(near, sending).status == LANEWAY_OK);
        ARRIVED(size);
    }
    const char *route;
    SUCCEEDS(laneway_route_of_put(near.worker, near.peer, remote, LARGE, &route));
    REQUIRE(strstr(route, transport) || !strcmp(route, "mapped"));
    SUCCEEDS(laneway_route_of_get(near.worker, near.peer, remote, LARGE, &route));
    REQUIRE(strstr(route, transport) || !strcmp(route, "mapped"));

    laneway_region *own;
    SUCCEEDS(laneway_register(near.context, got, 100, LANEWAY_ACCESS_ALL, &own));
    laneway_options in_own = {.size = sizeof in_own, .region = own};
    INVALID(laneway_get(near.worker, near.peer, remote, 0, got + 1, 100, &in_own, &receiving), "within");
    memset(got, 0, 100);
    SUCCEEDS(laneway_get(near.worker, near.peer, remote, 0, got, 100, &in_own, &receiving));
    REQUIRE(finish(near, receiving).length == 100 && !memcmp(got, memory, 100));
    /* A program that was built before the field has no such bytes. */
    in_own.size = offsetof(laneway_options, region);
    SUCCEEDS(laneway_get(near.worker, near.peer, remote, 0, got + 1, 100, &in_own, &receiving));
    REQUIRE(finish(near, receiving).length == 100 && !memcmp(got + 1, memory, 100));
    UNTIL(laneway_region_close(own) == LANEWAY_OK);

    laneway_range ranges[] = {{100, 3}, {50, 5}};
    SUCCEEDS(laneway_put_list(near.worker, near.peer, remote, ranges, 2, "abcdefgh", 8, NULL, &sending));
    SUCCEEDS(laneway_flush(near.worker, LANEWAY_ANYONE, NULL, &sending));
    REQUIRE(finish(near, sending).status == LANEWAY_OK && !memcmp(memory + 50, "defgh", 5));
    SUCCEEDS(laneway_get_list(near.worker, near.peer, remote, ranges, 2, got, 8, NULL, &receiving));
    REQUIRE(finish(near, receiving).status == LANEWAY_OK && !memcmp(got, "abcdefgh", 8));
    ranges[0].offset = UINT64_MAX;
    INVALID(laneway_get_list(near.worker, near.peer, remote, ranges, 2, got, 8, NULL, &receiving), "overflows");

    SUCCEEDS(laneway_put_notify(near.worker, near.peer, remote, 0, 77, "\0\0\0\0\0\0\0", 8, NULL, &sending));
    post_receive(77, 0, NULL);
    finish_both();
    /* Each of these finds what the one before it left, and the last leaves zero. */
    const uint64_t steps[][3] = {{LANEWAY_ATOMIC_OP_ADD, 12, 0}, {LANEWAY_ATOMIC_OP_AND, 6, 12}, {LANEWAY_ATOMIC_OP_OR, 5, 4},
        {LANEWAY_ATOMIC_OP_XOR, 3, 5}, {LANEWAY_ATOMIC_OP_COMPARE_SWAP, 9, 6}, {LANEWAY_ATOMIC_OP_SWAP, 0, 9}};
    for (int at = 0; at < 12; at++) {
        const uint64_t *step = steps[at % 6];
        laneway_atomic_op atomic = {(uint32_t)step[0], at < 6 ? 4 : 8, true, step[1], step[2]};
        SUCCEEDS(laneway_atomic(near.worker, near.peer, remote, 0, &atomic, NULL, &receiving));
        laneway_outcome outcome = finish(near, receiving);
        REQUIRE(outcome.status == LANEWAY_OK && outcome.value == step[2]);
    }
    laneway_atomic_op add = {LANEWAY_ATOMIC_OP_ADD, 8, false, 1ull << 40, 0};
    SUCCEEDS(laneway_atomic(near.worker, near.peer, remote, 0, &add, NULL, &sending));
    UNTIL(*(volatile uint64_t *)(void *)memory == add.operand);
    add.width = 2;
    INVALID(laneway_atomic(near.worker, near.peer, remote, 0, &add, NULL, &sending), "width");
    SUCCEEDS(laneway_put(near.worker, near.peer, remote, LARGE, sent, 1, NULL, &sending));
    REQUIRE(finish(near, sending).status == LANEWAY_ERROR_DENIED);
    SUCCEEDS(laneway_remote_close(remote));
    UNTIL(laneway_region_close(region) == LANEWAY_OK);
}

static void regions_take_puts_gets_and_atomics(void) {
    static uint64_t own[LARGE / 8];
    void *memory;
    laneway_region *region;
    INVALID(laneway_allocate(far.context, LARGE, 0, &memory, &region), "access");
    SUCCEEDS(laneway_allocate(far.context, LARGE, LANEWAY_ACCESS_ALL, &memory, &region));
    access_region(region, memory);
    SUCCEEDS(laneway_register(far.context, own, LARGE, LANEWAY_ACCESS_ALL, &region));
    access_region(region, (unsigned char *)own);
}

static void note(laneway_worker *worker, const laneway_outcome *outcome, void *noted) {
    (void)worker;
    REQUIRE(*(laneway_status *)noted == LANEWAY_PENDING);
    *(laneway_status *)noted = outcome->status;
}

static void cancel_receive(laneway_worker *worker, const laneway_outcome *outcome, void *user) {
    (void)outcome, (void)user;
    INVALID(laneway_wait(worker, receiving, NULL), "being waited for");
    SUCCEEDS(laneway_cancel(worker, receiving));
}

static void requests_end_once_by_callback_cancel_or_time(void) {
    laneway_status noted = LANEWAY_PENDING;
    post_send(1, 8, LANEWAY_OPTIONS(.callback = note, .user = &noted));
    REQUIRE(noted == LANEWAY_PENDING);
    UNTIL(noted == LANEWAY_OK);

    noted = LANEWAY_PENDING;
    post_receive(2, 8, LANEWAY_OPTIONS(.callback = note, .user = &noted));
    INVALID(laneway_detach(far.worker, receiving), "has a callback");
    SUCCEEDS(laneway_cancel(far.worker, receiving));
    UNTIL(noted == LANEWAY_ERROR_CANCELLED);
    INVALID(laneway_cancel(far.worker, receiving), "may have ended");

    post_receive(2, 8, LANEWAY_OPTIONS(.timeout_ns = 1000000));
    FAILS(laneway_wait(far.worker, receiving, NULL), LANEWAY_ERROR_TIMED_OUT, "deadline");
    post_receive(2, 8, LANEWAY_OPTIONS(.timeout_ns = 1000000, .callback = cancel_receive));
    post_receive(3, 8, NULL);
    REQUIRE(laneway_wait(far.worker, receiving, NULL) == LANEWAY_ERROR_CANCELLED);
}

static void note_closing(laneway_worker *worker, const laneway_outcome *outcome, void *noted) {
    REQUIRE(laneway_progress(worker) == LANEWAY_ERROR_CLOSED && laneway_worker_close(worker) == LANEWAY_ERROR_CLOSED);
    note(worker, outcome, noted);
}

static void closing_a_worker_ends_all_that_it_holds(void) {
    laneway_message message;
    laneway_listener listener;
    laneway_status noted = LANEWAY_PENDING;
    const char *bound;
    post_send(1, LARGE, NULL);
    UNTIL(laneway_claim(far.worker, far.peer, 0, 0, &message) == LANEWAY_OK);
    SUCCEEDS(laneway_listen(far.worker, "127.0.0.1:0", &listener, &bound));
    post_receive(2, 8, NULL);
    post_receive(3, 8, LANEWAY_OPTIONS(.callback = note_closing, .user = &noted));
    SUCCEEDS(laneway_lost(near.worker, near.peer, NULL, &receiving));
    SUCCEEDS(laneway_worker_close(far.worker));
    far.worker = NULL;
    REQUIRE(noted == LANEWAY_ERROR_CLOSED && finish(near, receiving).status == LANEWAY_ERROR_PEER_CLOSED);
}

static void a_listener_accepts_and_rejects_with_private_data(void) {
    laneway_listener listener;
    laneway_incoming incoming;
    laneway_bytes data;
    const char *bound;
    SUCCEEDS(laneway_listen(far.worker, "127.0.0.1:0", &listener, &bound));
    for (int accepts = 0; accepts < 2; accepts++) {
        SUCCEEDS(laneway_dial(near.worker, bound, "knock", 5, &near.peer));
        UNTIL(laneway_next_incoming(far.worker, listener, &incoming) == LANEWAY_OK);
        REQUIRE(strstr(incoming.peer, "127.0.0.1:"));
        INVALID(laneway_reject(far.worker, incoming.id, sent, 4097), "at most 4096");
        data = incoming.private_data;
        SUCCEEDS(accepts ? laneway_accept(far.worker, incoming.id, data.data, data.length, &far.peer)
                         : laneway_reject(far.worker, incoming.id, data.data, data.length));
        SUCCEEDS(laneway_connected(near.worker, near.peer, NULL, &sending));
        REQUIRE(finish(near, sending).status == (accepts ? LANEWAY_OK : LANEWAY_ERROR_REJECTED));
        SUCCEEDS(laneway_private_data(near.worker, near.peer, &data));
        REQUIRE(data.length == 5 && !memcmp(data.data, "knock", 5));
    }
    SUCCEEDS(laneway_unlisten(far.worker, listener));
    INVALID(laneway_next_incoming(far.worker, listener, &incoming), "names nothing");
    post_send(1, 8, NULL);
    post_receive(1, 8, NULL);
    finish_both();
    post_receive(1, 8, NULL);
    SUCCEEDS(laneway_abort(near.worker, near.peer));
    REQUIRE(finish(far, receiving).status == LANEWAY_ERROR_PEER_LOST);
}

static void *wake(void *worker) {
    SUCCEEDS(laneway_wake(worker));
    return NULL;
}

static void a_sleeper_wakes_for_a_message_or_another_thread(void) {
    struct pollfd sleeper = {.events = POLLIN};
    pthread_t thread;
    SUCCEEDS(laneway_descriptor(far.worker, &sleeper.fd));
    UNTIL(laneway_arm(far.worker) == LANEWAY_OK);
    post_send(1, 8, NULL);
    REQUIRE(poll(&sleeper, 1, 60000) == 1);
    UNTIL(laneway_worker_wait(far.worker, 1000000) == LANEWAY_PENDING);
    REQUIRE(pthread_create(&thread, NULL, wake, far.worker) == 0);
    SUCCEEDS(laneway_worker_wait(far.worker, LANEWAY_FOREVER));
    pthread_join(thread, NULL);
}

static void an_endpoint_tells_its_peer_and_what_it_carried(void) {
    laneway_counters counters;
    laneway_lane lane;
    const char *text;
    char pid[32];
    EACH_SIZE(size) post_receive(1, size, NULL), post_send(1, size, NULL), finish_both();
    uint64_t total = 8 + 70000 + LARGE, on_lanes = 0;
    SUCCEEDS(laneway_endpoint_counters(near.worker, near.peer, &counters));
    REQUIRE(counters.sent_messages == 4 && counters.sent_bytes == total && counters.received_messages == 0);
    SUCCEEDS(laneway_endpoint_counters(far.worker, far.peer, &counters));
    REQUIRE(counters.received_messages == 4 && counters.received_bytes == total && counters.sent_bytes == 0);
    for (size_t at = 0; at < counters.lanes; at++, on_lanes += lane.received_bytes) {
        SUCCEEDS(laneway_endpoint_lane(far.worker, far.peer, at, &lane));
        REQUIRE(strstr(lane.name, transport) && lane.sent_bytes == 0);
    }
    REQUIRE(on_lanes == total);
    INVALID(laneway_endpoint_lane(far.worker, far.peer, counters.lanes, &lane), "`index`");

    snprintf(pid, sizeof pid, "pid %d", getpid());
    SUCCEEDS(laneway_peer_name(near.worker, near.peer, &text));
    REQUIRE(strstr(text, pid));
}

static void *user_of(laneway_worker *worker, laneway_endpoint endpoint) {
    void *kept;
    SUCCEEDS(laneway_endpoint_user(worker, endpoint, &kept));
    return kept;
}

static void find_the_lost(laneway_worker *worker, const laneway_outcome *outcome, void *found) {
    *(void **)found = user_of(worker, outcome->source);
}

static void a_loss_names_its_endpoint_which_keeps_its_pointer_until_it_is_closed(void) {
    void *found = NULL;
    REQUIRE(!user_of(near.worker, near.peer));
    SUCCEEDS(laneway_endpoint_set_user(near.worker, near.peer, &near));
    SUCCEEDS(laneway_endpoint_set_user(far.worker, far.peer, &far));
    post_receive(1, 8, NULL), post_send(1, 8, NULL);
    REQUIRE(user_of(far.worker, finish(far, receiving).source) == &far);

    SUCCEEDS(laneway_lost(near.worker, near.peer, LANEWAY_OPTIONS(.callback = find_the_lost, .user = &found), &sending));
    SUCCEEDS(laneway_lost(near.worker, near.peer, NULL, &receiving));
    SUCCEEDS(laneway_abort(far.worker, far.peer));
    UNTIL(found == &near);
    /* The second is posted after the loss. */
    for (int at = 0; at < 2; at++) {
        if (at) SUCCEEDS(laneway_lost(near.worker, near.peer, NULL, &receiving));
        laneway_outcome outcome = finish(near, receiving);
        REQUIRE(outcome.status == LANEWAY_ERROR_PEER_LOST);
        IS_PEER(outcome.source, near);
    }
    SUCCEEDS(laneway_endpoint_close(near.worker, near.peer, NULL, &sending));
    finish(near, sending);
    REQUIRE(!user_of(near.worker, near.peer) && !user_of(far.worker, far.peer));
    REQUIRE(laneway_endpoint_set_user(near.worker, near.peer, &near) == LANEWAY_ERROR_CLOSED);
    REQUIRE(laneway_endpoint_set_user(far.worker, far.peer, &far) == LANEWAY_ERROR_CLOSED);
}

static void wrong_arguments_start_nothing(void) {
    laneway_context *context;
    const char *route, *unknown = "transprots=mm", *bare = "transports";
    INVALID(laneway_open(&bare, 1, &context), "name=value");
    FAILS(laneway_open(&unknown, 1, &context), LANEWAY_ERROR_SETTINGS, "transprots");
    FAILS(laneway_connect(near.worker, "junk", 4, &far.peer), LANEWAY_ERROR_MALFORMED, "address");
    INVALID(laneway_send(near.worker, far.peer, 1, sent, 8, NULL, &sending), "not one of this worker's");
    INVALID(laneway_wait(near.worker, sending, NULL), "names nothing");
    INVALID(laneway_send(near.worker, LANEWAY_ANYONE, 1, sent, 8, NULL, &sending), "endpoint");

    struct {
        laneway_options options;
        uint64_t later;
    } wrong[] = {{.options = {0}}, {{.size = sizeof *wrong}, 1}, {.options = *LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_EXACT)},
        {.options = *LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_AFTER_STREAM)}};
    const char *words[] = {"sizeof(laneway_options)", "later version", "does not take", "work_kind"};
    for (int at = 0; at < 4; at++)
        INVALID(laneway_send(near.worker, near.peer, 1, sent, 8, &wrong[at].options, &sending), words[at]);
    post_send(1, 8, LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_AFTER_STREAM, .work_kind = "absent"));
    REQUIRE(laneway_wait(near.worker, sending, NULL) < 0 && strstr(laneway_error_text(), "absent"));

    wrong[1].later = 0;
    post_send(2, 8, &wrong[1].options);
    SUCCEEDS(laneway_receive(far.worker, far.peer, 0, 0, got, 8, NULL, &receiving));
    REQUIRE(finish(far, receiving).value == 2);
    SUCCEEDS(laneway_route(near.worker, near.peer, 8, &route));
    printf("Laneway %s, by %s\n", laneway_version(), route);
}

int main(void) {
    transport = getenv("LANEWAY_TRANSPORTS");
    REQUIRE(transport);
    void (*const tests[])(void) = {tags_match_by_mask_and_say_who_sent_them, a_synchronous_send_waits_for_its_claim,
        lists_and_datatypes_are_buffers, a_handler_keeps_or_discards_its_message,
        a_stream_is_read_in_any_parts_until_its_end, regions_take_puts_gets_and_atomics,
        requests_end_once_by_callback_cancel_or_time, closing_a_worker_ends_all_that_it_holds,
        a_listener_accepts_and_rejects_with_private_data, a_sleeper_wakes_for_a_message_or_another_thread,
        an_endpoint_tells_its_peer_and_what_it_carried,
        a_loss_names_its_endpoint_which_keeps_its_pointer_until_it_is_closed, wrong_arguments_start_nothing};
    for (size_t at = 0; at < LARGE; at++) sent[at] = (unsigned char)(at % 251 + 1);
    for (size_t at = 0; at < sizeof tests / sizeof *tests; at++) {
        open_sides();
        tests[at]();
        close_sides();
    }
    return 0;
}
