/* Generic datatypes and lists. */
#include "rig.h"

static void ignore_send(void *request, ucs_status_t status) { (void)request, (void)status; }

static void ignore_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    (void)request, (void)status, (void)info;
}

/* A generic datatype of elements of three bytes, which packs only whole ones. */
struct walk {
    char *bytes;
    size_t length;
};
static int open_walks;
/* The most room given to pack into, and the most bytes given to unpack. */
static size_t most_packed, most_unpacked;

static void *start_unpack(void *unused, void *buffer, size_t count) {
    struct walk *walk = malloc(sizeof *walk);
    CHECK(walk && !unused);
    *walk = (struct walk){buffer, 3 * count};
    open_walks++;
    return walk;
}

static void *start_pack(void *unused, const void *buffer, size_t count) {
    return start_unpack(unused, (void *)buffer, count);
}

static size_t packed_size(void *walk) { return ((struct walk *)walk)->length; }

static size_t pack(void *state, size_t offset, void *into, size_t room) {
    const struct walk *walk = state;
    size_t left = walk->length - offset, most = room < 3000 ? room / 3 * 3 : 3000, length = left < most ? left : most;
    CHECK(offset % 3 == 0);
    most_packed = room > most_packed ? room : most_packed;
    memcpy(into, walk->bytes + offset, length);
    return length;
}

static ucs_status_t unpack(void *walk, size_t offset, const void *from, size_t length) {
    CHECK(offset % 3 == 0 && length % 3 == 0);
    most_unpacked = length > most_unpacked ? length : most_unpacked;
    memcpy(((struct walk *)walk)->bytes + offset, from, length);
    return UCS_OK;
}

static void end_walk(void *walk) {
    free(walk);
    open_walks--;
}

static ucp_datatype_t triples(void) {
    ucp_generic_dt_ops_t functions = {start_pack, start_unpack, packed_size, pack, unpack, end_walk};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&functions, NULL, &datatype));
    return datatype;
}

LANEWAY_CASE(a_generic_datatype_gets_whole_elements_and_is_finished_once) {
    ucp_datatype_t datatype = triples();
    for (size_t count = 1; count < LARGE / 3; count *= 500) {
        void *request = ucp_tag_recv_nb(receiver, sink, LARGE / 3, datatype, 1, EVERY_BIT, ignore_receive);
        OK(finish(ucp_tag_send_nb(out, source, count, datatype, 1, ignore_send)));
        OK(finish(request));
        CHECK(memcmp(sink, source, 3 * count) == 0 && sink[3 * count] == 0 && open_walks == 0);
    }
    void *request = ucp_tag_recv_nb(receiver, sink, 5, datatype, 1, EVERY_BIT, ignore_receive);
    ucp_request_cancel(receiver, request);
    CHECK(finish(request) == UCS_ERR_CANCELED && open_walks == 0);

    ucp_datatype_attr_t about = {
        .field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_COUNT,
        .count = 7,
    };
    OK(ucp_dt_query(datatype, &about));
    CHECK(about.packed_size == 21 && open_walks == 0);
    ucp_dt_destroy(datatype);
}

CASE(a_long_generic_message_is_packed_and_unpacked_piece_by_piece) {
    enum { COUNT = 16 * LARGE, LENGTH = 3 * COUNT };
    char *from = malloc(LENGTH), *to = malloc(LENGTH);
    CHECK(from && to);
    for (size_t at = 0; at < LENGTH; at++)
        from[at] = (char)(at % 251);
    ucp_datatype_t datatype = triples();
    void *request = ucp_tag_recv_nb(receiver, to, COUNT, datatype, 1, EVERY_BIT, ignore_receive);
    OK(finish(ucp_tag_send_nb(out, from, COUNT, datatype, 1, ignore_send)));
    OK(finish(request));
    CHECK(memcmp(from, to, LENGTH) == 0 && most_packed <= 2 * LARGE && most_unpacked <= 2 * LARGE);
    ucp_dt_destroy(datatype);
    free(from);
    free(to);
}

static ucs_status_t never_called(void *unused, const void *header, size_t header_length, void *data, size_t length,
                                 const ucp_am_recv_param_t *about) {
    (void)unused, (void)header, (void)header_length, (void)data, (void)length, (void)about;
    abort();
}

LANEWAY_CASE(an_eager_message_that_the_receiver_has_no_memory_for_fails_its_send) {
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_DATATYPE,
        .flags = UCP_AM_SEND_FLAG_EAGER,
        .datatype = triples(),
    };
    handle(receiver, 1, never_called, NULL);
    CHECK(finish(ucp_am_send_nbx(out, 1, NULL, 0, source, (size_t)1 << 56, &params)) == UCS_ERR_CANCELED);
    ucp_dt_destroy(params.datatype);
}

CASE(lists_are_gathered_and_scattered) {
    ucp_dt_iov_t from[] = {{source, 10}, {NULL, 0}, {source + 10, LARGE - 10}};
    ucp_dt_iov_t to[] = {{sink + 1000, LARGE - 1000}, {sink, 1000}};
    void *request = ucp_tag_recv_nb(receiver, to, 2, ucp_dt_make_iov(), 1, EVERY_BIT, ignore_receive);
    OK(finish(ucp_tag_send_nb(out, from, 3, ucp_dt_make_iov(), 1, ignore_send)));
    OK(finish(request));
    CHECK(memcmp(sink + 1000, source, LARGE - 1000) == 0 && memcmp(sink, source + LARGE - 1000, 1000) == 0);
}
