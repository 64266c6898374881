/* Two workers in one thread, each with a context of its own, stepped by hand. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <laneway.h>

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define SUCCEEDS(call) REQUIRE((call) == LANEWAY_OK)
#define FAILS(call, status, words) REQUIRE((call) == (status) && strstr(laneway_error_text(), words))
#define INVALID(call, words) FAILS(call, LANEWAY_ERROR_INVALID, words)

/* Steps both workers until `condition` holds. */
#define UNTIL(condition) \
    for (time_t start = time(NULL); !(condition); laneway_progress(near.worker), laneway_progress(far.worker)) \
        REQUIRE(time(NULL) - start < 60)

static struct side {
    laneway_context *context;
    laneway_worker *worker;
    laneway_endpoint peer;
} near, far;

static inline void require(bool holds, const char *what, int line) {
    if (holds) return;
    fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, what, laneway_error_text());
    exit(1);
}

static inline laneway_outcome finish(struct side side, laneway_request request) {
    laneway_outcome outcome;
    laneway_status status;
    UNTIL((status = laneway_test(side.worker, request, &outcome)) != LANEWAY_PENDING);
    REQUIRE(status != LANEWAY_ERROR_INVALID && outcome.status == status);
    return outcome;
}

static inline void open_sides(void) {
    struct side *sides[] = {&near, &far};
    const char *settings[] = {"close_timeout=1s"};
    for (int at = 0; at < 2; at++) {
        SUCCEEDS(laneway_open(settings, 1, &sides[at]->context));
        SUCCEEDS(laneway_worker_open(sides[at]->context, &sides[at]->worker));
    }
    for (int at = 0; at < 2; at++) {
        laneway_bytes address;
        SUCCEEDS(laneway_worker_address(sides[!at]->worker, &address));
        SUCCEEDS(laneway_connect(sides[at]->worker, address.data, address.length, &sides[at]->peer));
    }
    for (int at = 0; at < 2; at++) {
        laneway_request request;
        SUCCEEDS(laneway_connected(sides[at]->worker, sides[at]->peer, NULL, &request));
        SUCCEEDS(finish(*sides[at], request).status);
    }
}

static inline void close_sides(void) {
    SUCCEEDS(laneway_close(near.context));
    SUCCEEDS(laneway_close(far.context));
    if (near.worker) SUCCEEDS(laneway_worker_close(near.worker));
    if (far.worker) SUCCEEDS(laneway_worker_close(far.worker));
}
