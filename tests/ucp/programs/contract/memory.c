/* Remote memory. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "rig.h"

struct window {
    ucp_mem_h memory;
    ucp_rkey_h key;
    char *bytes;
    uint64_t address;
};

static struct window open_window(void *address, size_t length, unsigned flags) {
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = flags,
    };
    ucp_mem_attr_t about = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    struct window window;
    void *packed;
    size_t packed_length;
    OK(ucp_mem_map(context, &params, &window.memory));
    OK(ucp_mem_query(window.memory, &about));
    OK(ucp_rkey_pack(context, window.memory, &packed, &packed_length));
    CHECK(about.length >= length && packed_length <= 1024);
    OK(ucp_ep_rkey_unpack(out, packed, &window.key));
    ucp_rkey_buffer_release(packed);
    window.bytes = about.address;
    window.address = (uintptr_t)about.address;
    return window;
}

static void close_window(struct window window) {
    ucp_rkey_destroy(window.key);
    OK(ucp_mem_unmap(context, window.memory));
}

LANEWAY_CASE(a_get_after_a_fence_sees_the_put_in_any_kind_of_memory) {
    static char own[LARGE];
    void *free_range = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(munmap(free_range, LARGE) == 0);
    struct window fixed = open_window(free_range, LARGE, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
    struct window windows[] = {fixed, open_window(NULL, LARGE, UCP_MEM_MAP_ALLOCATE), open_window(own, LARGE, 0)};
    CHECK(fixed.bytes == free_range);
    for (int at = 0; at < 3; at++) {
        struct window window = windows[at];
        memset(sink, 0, LARGE);
        CHECK(ucp_put_nbi(out, source, LARGE - 8, window.address + 8, window.key) >= UCS_OK);
        OK(finish(ucp_worker_flush_nbx(sender, &plain)));
        CHECK(memcmp(window.bytes + 8, source, LARGE - 8) == 0);
        CHECK(ucp_put_nbi(out, "fenced", 6, window.address, window.key) >= UCS_OK);
        OK(ucp_worker_fence(sender));
        OK(finish(ucp_get_nbx(out, sink, LARGE, window.address, window.key, &plain)));
        CHECK(memcmp(sink, "fenced", 6) == 0 && memcmp(sink + 8, source, LARGE - 8) == 0);
        void *direct;
        CHECK(ucp_rkey_ptr(window.key, window.address + 8, &direct) != UCS_OK || memcmp(direct, source, 99) == 0);
        close_window(window);
    }
}

CASE(memory_of_no_length_has_a_key) {
    struct window window = open_window(NULL, 0, 0);
    OK(ucp_put_nbi(out, NULL, 0, 0, window.key));
    close_window(window);
}

static void ignore(void *request, ucs_status_t status) { (void)request, (void)status; }

CASE(atomics_of_both_widths_return_the_old_value) {
    struct window window = open_window(NULL, 64, UCP_MEM_MAP_ALLOCATE);
    for (size_t width = 4; width <= 8; width += 4) {
        /* Each step: the operation, its operand, and the word before it. */
        uint64_t steps[][3] = {{UCP_ATOMIC_FETCH_OP_FADD, 5, 1},  {UCP_ATOMIC_FETCH_OP_FOR, 9, 6},
                               {UCP_ATOMIC_FETCH_OP_FAND, 13, 15}, {UCP_ATOMIC_FETCH_OP_FXOR, 1, 13},
                               {UCP_ATOMIC_FETCH_OP_SWAP, 3, 12},  {UCP_ATOMIC_FETCH_OP_CSWAP, 4, 3},
                               {UCP_ATOMIC_FETCH_OP_CSWAP, 3, 3},  {UCP_ATOMIC_FETCH_OP_FADD, 0, 99}};
        memset(window.bytes, 0, 64);
        OK(ucp_atomic_post(out, UCP_ATOMIC_POST_OP_ADD, 1, width, window.address, window.key));
        OK(finish(ucp_ep_flush_nb(out, 0, ignore)));
        for (size_t at = 0; at < sizeof steps / sizeof *steps; at++) {
            uint64_t reply = 99;
            OK(finish(ucp_atomic_fetch_nb(out, (ucp_atomic_fetch_op_t)steps[at][0], steps[at][1], &reply, width,
                                          window.address, window.key, ignore)));
            CHECK(reply == steps[at][2]);
        }
    }
    close_window(window);
}

static atomic_int is_over;

static void *serve(void *unused) {
    while (!is_over)
        ucp_worker_progress(receiver);
    return unused;
}

LANEWAY_CASE(the_blocking_calls_wait_for_the_target) {
    static uint64_t words[2];
    struct window window = open_window(words, sizeof words, 0);
    uint64_t wide = 40;
    uint32_t narrow = 1;
    pthread_t server;
    CHECK(pthread_create(&server, NULL, serve, NULL) == 0);
    OK(ucp_put(out, &wide, 8, window.address, window.key));
    OK(ucp_atomic_add64(out, 2, window.address, window.key));
    OK(ucp_ep_flush(out));
    OK(ucp_atomic_cswap64(out, 42, 7, window.address, window.key, &wide));
    OK(ucp_atomic_swap32(out, 5, window.address + 8, window.key, &narrow));
    CHECK(wide == 42 && narrow == 0);
    OK(ucp_get(out, &wide, 8, window.address, window.key));
    OK(ucp_atomic_fadd32(out, 1, window.address + 8, window.key, &narrow));
    OK(ucp_worker_flush(sender));
    is_over = 1;
    CHECK(pthread_join(server, NULL) == 0 && wide == 7 && narrow == 5);
    close_window(window);
}

/* NIXL frees its requests unread, and trusts the flush. */
LANEWAY_CASE(a_flush_fails_if_an_access_has_failed_whose_request_was_freed) {
    static char own[64];
    struct window closed[] = {open_window(own, 64, 0), open_window(NULL, 64, UCP_MEM_MAP_ALLOCATE)};
    for (int at = 0; at < 2; at++) {
        OK(ucp_mem_unmap(context, closed[at].memory));
        for (int is_put = 0; is_put < 2; is_put++) {
            ucp_request_param_t later = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
            void *access = is_put ? ucp_put_nbx(out, source, 8, closed[at].address, closed[at].key, &later)
                                  : ucp_get_nbx(out, sink, 8, closed[at].address, closed[at].key, &later);
            CHECK(UCS_PTR_IS_PTR(access));
            ucp_request_free(access);
            CHECK(finish(ucp_ep_flush_nbx(out, &plain)) != UCS_OK);
            OK(finish(ucp_ep_flush_nbx(out, &plain)));
        }
        ucp_rkey_destroy(closed[at].key);
    }
}

LANEWAY_CASE(an_access_outside_its_window_or_with_a_remote_datatype_fails) {
    ucp_request_param_t listed = {.op_attr_mask = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE, .remote_datatype = BYTES};
    struct window window = open_window(NULL, 64, UCP_MEM_MAP_ALLOCATE);
    CHECK(finish(ucp_put_nbx(out, source, 8, window.address, window.key, &listed)) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_put_nbi(out, source, 8, window.address - 1, window.key) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_get_nbi(out, sink, 8, window.address + 57, window.key) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_atomic_post(out, UCP_ATOMIC_POST_OP_ADD, 1, 3, window.address, window.key) == UCS_ERR_INVALID_PARAM);
    close_window(window);
}

LANEWAY_CASE(a_flush_of_mapped_memory_does_not_wait_for_the_receiver_of_a_message) {
    struct window window = open_window(NULL, LARGE, UCP_MEM_MAP_ALLOCATE);
    void *direct;
    /* The two connect. */
    CHECK(!UCS_PTR_IS_ERR(ucp_tag_send_nbx(out, NULL, 0, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(receiver, NULL, 0, 1, EVERY_BIT, &plain)));
    OK(finish(ucp_tag_send_nbx(out, "first", 5, 2, &plain)));
    int is_mapped = ucp_rkey_ptr(window.key, window.address, &direct) == UCS_OK;
    if (is_mapped)
        CHECK(ucp_put_nbi(out, source, 4096, window.address, window.key) >= UCS_OK);
    ucs_status_ptr_t flush = ucp_worker_flush_nbx(sender, &plain);
    while (UCS_PTR_IS_PTR(flush) && ucp_request_check_status(flush) == UCS_INPROGRESS)
        ucp_worker_progress(sender);
    OK(finish(flush));
    CHECK(!is_mapped || memcmp(window.bytes, source, 4096) == 0);
    OK(finish(ucp_tag_recv_nbx(receiver, sink, 5, 2, EVERY_BIT, &plain)));
    close_window(window);
}

enum { BLOCKS = 300, BLOCK = 100 };

LANEWAY_CASE(gets_that_are_freed_at_once_have_ended_by_the_flush) {
    struct window theirs = open_window(source, LARGE, 0), ours = open_window(sink, LARGE, 0);
    ucp_request_param_t known = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = ours.memory};
    memset(sink, 0, LARGE);
    for (int at = 0; at < BLOCKS; at++) {
        int place = at * 7 % BLOCKS * BLOCK;
        ucs_status_ptr_t get = ucp_get_nbx(out, sink + place, BLOCK, theirs.address + place, theirs.key, &known);
        CHECK(!UCS_PTR_IS_ERR(get));
        if (get)
            ucp_request_free(get);
    }
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
    CHECK(memcmp(sink, source, BLOCKS * BLOCK) == 0 && sink[BLOCKS * BLOCK] == 0);
    close_window(ours);
    close_window(theirs);
}

LANEWAY_CASE(a_scatter_gather_list_spans_regions_and_is_refused_whole) {
    static char first[LARGE];
    struct window windows[] = {open_window(first, LARGE, 0), open_window(NULL, LARGE, UCP_MEM_MAP_ALLOCATE)};
    void *buffers[BLOCKS];
    size_t lengths[BLOCKS], counts[BLOCKS], strides[BLOCKS];
    uint64_t addresses[BLOCKS];
    ucp_rkey_h keys[BLOCKS];
    /* Each element is two blocks with a gap between them here, and one run there. */
    for (int at = 0; at < BLOCKS; at++) {
        buffers[at] = source + 3 * at * BLOCK;
        lengths[at] = BLOCK, counts[at] = 2, strides[at] = 2 * BLOCK;
        addresses[at] = windows[at % 2].address + 2 * at * BLOCK, keys[at] = windows[at % 2].key;
    }
    ucp_dt_local_sgl_t local = {
        .field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS | UCP_DT_LOCAL_SGL_FIELD_COUNTS |
                      UCP_DT_LOCAL_SGL_FIELD_STRIDES,
        .buffers = buffers,
        .lengths = lengths,
        .counts = counts,
        .strides = strides,
    };
    ucp_dt_remote_sgl_t remote = {
        .field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        .remote_addrs = addresses,
        .rkeys = keys,
    };
    ucp_request_param_t lists = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                        UCP_OP_ATTR_FIELD_REMOTE_COUNT,
        .datatype = ucp_dt_make_sgl(),
        .remote_datatype = ucp_dt_make_sgl(),
        .remote = &remote,
        .remote_count = BLOCKS,
    };
    addresses[BLOCKS - 1] += LARGE;
    CHECK(finish(ucp_put_nbx(out, &local, BLOCKS, 0, NULL, &lists)) == UCS_ERR_INVALID_PARAM);
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
    CHECK(memcmp(first, first + 1, LARGE - 1) == 0);

    addresses[BLOCKS - 1] -= LARGE;
    OK(finish(ucp_put_nbx(out, &local, BLOCKS, 0, NULL, &lists)));
    OK(finish(ucp_ep_flush_nbx(out, &plain)));
    memset(sink, 0, LARGE);
    for (int at = 0; at < BLOCKS; at++) {
        CHECK(memcmp(windows[at % 2].bytes + (2 * at + 1) * BLOCK, source + (3 * at + 2) * BLOCK, BLOCK) == 0);
        buffers[at] = sink + 3 * at * BLOCK;
    }
    OK(finish(ucp_get_nbx(out, &local, BLOCKS, 0, NULL, &lists)));
    for (int at = 0; at < 3 * BLOCKS * BLOCK; at++)
        CHECK(sink[at] == (at / BLOCK % 3 == 1 ? 0 : source[at]));
    close_window(windows[0]);
    close_window(windows[1]);
}
