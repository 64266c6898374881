/* The values of every collective, type and reduction. With the argument "cuda", the buffers are CUDA's. */
#include <dlfcn.h>

#include "ranks.h"

enum { LONGEST = 20000, ROOM = RANKS * (LONGEST + 2 * RANKS), UNTOUCHED = -1 };

static const laneway_options *options;
static void *driver;
static int32_t *buffers[2], host[ROOM];

/* Calls a function of the CUDA driver, which has parameters of these types. */
#define CUDA(name, types, ...) REQUIRE(((int(*) types)dlsym(driver, #name))(__VA_ARGS__) == 0)

static void allocate_on_host(void) {
    static _Alignas(8) int32_t memory[2][ROOM];
    buffers[0] = memory[0], buffers[1] = memory[1];
}

static void allocate_on_device(void) {
    void *primary;
    REQUIRE((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &primary, 0);
    CUDA(cuCtxPushCurrent_v2, (void *), primary);
    for (int at = 0; at < 2; at++) CUDA(cuMemAlloc_v2, (int32_t **, size_t), &buffers[at], sizeof host);
}

/* Copies between memories of any kind. */
static void copy(void *into, const void *from, size_t length) {
    if (!driver) {
        memcpy(into, from, length);
        return;
    }
    CUDA(cuMemcpyAsync, (void *, const void *, size_t, void *), into, from, length, NULL);
    CUDA(cuCtxSynchronize, (void));
}

/* The case under test: the elements in each rank's block, where that begins, and their total. */
static bool is_in_place, is_varying;
static size_t count, root, counts[RANKS], starts[RANKS], total;
static int32_t *input, *output;

/* What a rank has at a place in its input. */
static int32_t value(size_t owner, size_t at) {
    return (owner + 1) * 1000000 + at;
}

static int32_t sum(size_t at) {
    int32_t result = 0;
    for (size_t owner = 0; owner < RANKS; owner++) result += value(owner, at);
    return result;
}

/* Clears both buffers, and puts `length` of this rank's values in the input from `start` on. */
static void fill(size_t start, size_t length) {
    memset(host, UNTOUCHED, sizeof host);
    copy(output, host, sizeof host);
    for (size_t at = 0; at < length; at++) host[start + at] = value(rank, at);
    copy(input, host, sizeof host);
}

/* Requires that the output has `length` elements from `start` on, each of which is `expression` of its `at`. */
#define HOLDS(start, length, expression) \
    do { \
        copy(host, output, sizeof host); \
        for (size_t at = 0; at < (length); at++) REQUIRE(host[(start) + at] == (expression)); \
        REQUIRE(is_in_place || host[total + RANKS * RANKS] == UNTOUCHED); \
    } while (0)

/* Off the root, what only that needs is null, unless the call is in place. */
#define AT_ROOT(pointer) (rank == root || is_in_place ? (pointer) : NULL)
#define RUN(function, ...) SUCCEEDS(ENDED(function(worker, world, __VA_ARGS__, options, &request)))

static void whole_buffers(void) {
    fill(0, count);
    RUN(laneway_broadcast, AT_ROOT(input), output, count, I32, root);
    HOLDS(0, count, value(root, at));

    fill(0, count);
    RUN(laneway_reduce, input, AT_ROOT(output), count, I32, SUM, root);
    HOLDS(0, count, rank == root ? sum(at) : is_in_place ? value(rank, at) : UNTOUCHED);

    fill(0, count);
    RUN(laneway_allreduce, input, output, count, I32, SUM);
    HOLDS(0, count, sum(at));
}

static void gathers(void) {
    fill(is_in_place ? starts[rank] : 0, counts[rank]);
    if (is_varying) RUN(laneway_allgather_varying, input, output, counts, I32);
    else RUN(laneway_allgather, input, output, count, I32);
    for (size_t from = 0; from < RANKS; from++) HOLDS(starts[from], counts[from], value(from, at));

    fill(is_in_place && rank == root ? starts[rank] : 0, counts[rank]);
    if (is_varying) RUN(laneway_gather_varying, input, counts[rank], AT_ROOT(output), AT_ROOT(counts), I32, root);
    else RUN(laneway_gather, input, AT_ROOT(output), count, I32, root);
    for (size_t from = 0; rank == root && from < RANKS; from++) HOLDS(starts[from], counts[from], value(from, at));
}

static void scatters(void) {
    fill(0, total);
    if (is_varying) RUN(laneway_reduce_scatter_varying, input, output, counts, I32, SUM);
    else RUN(laneway_reduce_scatter, input, output, count, I32, SUM);
    HOLDS(is_in_place ? starts[rank] : 0, counts[rank], sum(starts[rank] + at));

    fill(0, total);
    if (is_varying) RUN(laneway_scatter_varying, AT_ROOT(input), AT_ROOT(counts), output, counts[rank], I32, root);
    else RUN(laneway_scatter, AT_ROOT(input), output, count, I32, root);
    HOLDS(is_in_place && rank == root ? starts[rank] : 0, counts[rank], value(root, starts[rank] + at));
}

/* How many elements one rank sends to another. In place, it gets as many back. */
static size_t between(size_t from, size_t to) {
    return is_varying ? count + from + (is_in_place ? to : to % 2) : count;
}

static void all_to_all(void) {
    size_t sent[RANKS], received[RANKS], length = 0, start = 0;
    for (size_t peer = 0; peer < RANKS; peer++) {
        length += sent[peer] = between(rank, peer);
        received[peer] = between(peer, rank);
    }
    fill(0, length);
    if (is_varying) RUN(laneway_all_to_all_varying, input, sent, output, received, I32);
    else RUN(laneway_all_to_all, input, output, count, I32);
    for (size_t from = 0; from < RANKS; start += received[from++]) {
        size_t skipped = 0;
        for (size_t to = 0; to < rank; to++) skipped += between(from, to);
        HOLDS(start, received[from], value(from, skipped + at));
    }
}

static void every_collective(void) {
    const size_t lengths[] = {0, 5, LONGEST};
    const laneway_options *on_host = LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_HOST_MEMORY);
    for (int at = 0; at < 12; at++) {
        is_in_place = at & 1, is_varying = at & 2, count = lengths[at / 4], root = at % RANKS, total = 0;
        input = buffers[0], output = buffers[!is_in_place];
        options = !driver && count == 5 ? on_host : NULL;
        for (size_t owner = 0; owner < RANKS; owner++) {
            starts[owner] = total;
            total += counts[owner] = count + (is_varying ? owner : 0);
        }
        whole_buffers(), gathers(), scatters(), all_to_all();
    }
    options = NULL;
}

/* Requires the result of reducing one element, of which each rank gives its own. */
#define REDUCES(type, element, reduction, result, ...) \
    do { \
        type mine = (type[RANKS]){__VA_ARGS__}[rank]; \
        copy(buffers[0], &mine, sizeof mine); \
        RUN(laneway_allreduce, buffers[0], buffers[1], 1, LANEWAY_ELEMENT_##element, LANEWAY_REDUCTION_##reduction); \
        copy(&mine, buffers[1], sizeof mine); \
        REQUIRE(mine == (type)(result)); \
    } while (0)

/* The least shows the sign, and the sum the width. */
#define INTEGERS(bits) \
    REDUCES(uint##bits##_t, U##bits, MINIMUM, 2, -1, 2, 3); \
    REDUCES(uint##bits##_t, U##bits, SUM, 4, -1, 2, 3); \
    REDUCES(int##bits##_t, I##bits, MINIMUM, -1, -1, 2, 3); \
    REDUCES(int##bits##_t, I##bits, SUM, -2, -7, 2, 3)

static void every_type_and_reduction(void) {
    INTEGERS(8);
    INTEGERS(16);
    INTEGERS(32);
    INTEGERS(64);
    /* 1 + 2 + 3 */
    REDUCES(uint16_t, F16, SUM, 0x4600, 0x3c00, 0x4000, 0x4200);
    REDUCES(uint16_t, BF16, SUM, 0x40c0, 0x3f80, 0x4000, 0x4040);
    REDUCES(float, F32, PRODUCT, -7.5, 1.5, -2, 2.5);
    REDUCES(double, F64, MAXIMUM, 2.5, 1.5, -3, 2.5);
    if (driver) return;
    REDUCES(uint8_t, U8, BIT_AND, 8, 9, 11, 12);
    REDUCES(uint8_t, U8, BIT_OR, 15, 9, 11, 12);
    REDUCES(uint8_t, U8, BIT_XOR, 14, 9, 11, 12);
    REDUCES(uint8_t, U8, AND, 1, 1, 2, 4);
    REDUCES(uint8_t, U8, AND, 0, 0, 0, 4);
    REDUCES(uint8_t, U8, OR, 1, 0, 2, 4);
    REDUCES(uint8_t, U8, XOR, 0, 0, 2, 4);
    REDUCES(uint8_t, U8, XOR, 1, 0, 0, 4);
}

static void everything(void) {
    SUCCEEDS(ENDED(laneway_barrier(worker, world, NULL, &request)));
    every_collective();
    every_type_and_reduction();
    /* No rank leaves while another still copies from its device. */
    SUCCEEDS(ENDED(laneway_barrier(worker, world, NULL, &request)));
}

int main(int arguments, char **values) {
    run_ranks(arguments > 1 && !strcmp(values[1], "cuda") ? allocate_on_device : allocate_on_host, everything);
    return 0;
}
