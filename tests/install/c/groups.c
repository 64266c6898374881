/* Forming and ending groups, the ways to learn that a collective has ended, and what goes wrong. */
#include "ranks.h"

/* Starts adding up a number from each rank, in place. */
static laneway_status add(laneway_group group, int32_t *number, const laneway_options *options) {
    return laneway_allreduce(worker, group, number, number, 1, I32, SUM, options, &request);
}

/* A new group of all ranks. */
static laneway_group duplicate(void) {
    laneway_group group;
    SUCCEEDS(laneway_group_split(worker, world, 0, 0, &group));
    return group;
}

static void meet(void) {
    SUCCEEDS(ENDED(laneway_barrier(worker, world, NULL, &request)));
}

static void splitting(void) {
    laneway_group part;
    size_t number, size;
    SUCCEEDS(laneway_group_split(worker, world, rank % 2, -(int64_t)rank, &part));
    SUCCEEDS(laneway_group_rank(worker, part, &number));
    SUCCEEDS(laneway_group_size(worker, part, &size));
    REQUIRE(number == (rank == 0) && size == (rank == 1 ? 1 : 2));
    int32_t sum = 1 << rank;
    SUCCEEDS(ENDED(add(part, &sum, NULL)));
    REQUIRE(sum == (rank == 1 ? 2 : 5));
    SUCCEEDS(laneway_group_close(worker, part));
    INVALID(laneway_group_close(worker, part), "`group` names nothing");
    INVALID(add(part, &sum, NULL), "`group` names nothing");
}

static void exchanged_members(void) {
    static char padded[RANKS][8192];
    laneway_bytes own, members[RANKS];
    laneway_group group;
    SUCCEEDS(laneway_worker_member(worker, &own));
    REQUIRE(own.length <= sizeof *padded);
    memcpy(padded[rank], own.data, own.length);
    SUCCEEDS(laneway_allgather(worker, world, padded, padded, sizeof *padded, LANEWAY_ELEMENT_U8, NULL, &request));
    SUCCEEDS(laneway_wait(worker, request, NULL));
    for (int at = 0; at < RANKS; at++) members[at] = (laneway_bytes){padded[at], sizeof *padded};
    SUCCEEDS(laneway_group_among(worker, 7, rank, members, RANKS, &group));
    int32_t sum = 1;
    SUCCEEDS(ENDED(add(group, &sum, NULL)));
    SUCCEEDS(laneway_group_tune(worker, group));
    SUCCEEDS(ENDED(add(group, &sum, NULL)));
    REQUIRE(sum == RANKS * RANKS);
    SUCCEEDS(laneway_group_close(worker, group));

    INVALID(laneway_group_among(worker, 8, RANKS, members, RANKS, &group), "no rank 3");
    members[1].length = 3;
    FAILS(laneway_group_among(worker, 8, rank, members, RANKS, &group), LANEWAY_ERROR_MALFORMED, "`members[1]`");
}

static void hosting(void) {
    char address[64] = "";
    laneway_listener listener;
    laneway_group group;
    const char *bound;
    if (rank == 0) {
        SUCCEEDS(laneway_listen(worker, "127.0.0.1:0", &listener, &bound));
        strcpy(address, bound);
    }
    SUCCEEDS(laneway_broadcast(worker, world, address, address, sizeof address, LANEWAY_ELEMENT_U8, 0, NULL, &request));
    SUCCEEDS(laneway_wait(worker, request, NULL));
    if (rank == 0) {
        SUCCEEDS(laneway_group_host(worker, listener, RANKS, &group));
        INVALID(laneway_unlisten(worker, listener), "`listener` names nothing");
    } else {
        SUCCEEDS(laneway_group_join(worker, address, rank, RANKS, &group));
    }
    int32_t sum = 1 << rank;
    SUCCEEDS(ENDED(add(group, &sum, NULL)));
    REQUIRE(sum == (1 << RANKS) - 1);
    SUCCEEDS(laneway_group_close(worker, group));
}

static void endpoints(void) {
    laneway_endpoint next, previous;
    laneway_request receiving;
    laneway_status status;
    size_t heard, before = (rank + RANKS - 1) % RANKS;
    SUCCEEDS(laneway_group_endpoint(worker, world, (rank + 1) % RANKS, &next));
    SUCCEEDS(laneway_group_endpoint(worker, world, before, &previous));
    SUCCEEDS(laneway_receive(worker, previous, 1, LANEWAY_WHOLE_TAG, &heard, sizeof heard, NULL, &receiving));
    SUCCEEDS(ENDED(laneway_send(worker, next, 1, &rank, sizeof rank, NULL, &request)));
    while ((status = laneway_poll(worker, receiving, NULL)) == LANEWAY_PENDING) {}
    REQUIRE(status == LANEWAY_OK && heard == before);
    INVALID(laneway_group_endpoint(worker, world, RANKS, &next), "no rank 3");
}

/* What a callback has been told. */
struct told {
    int times;
    laneway_status status;
    char text[256];
};

static void note(laneway_worker *own, const laneway_outcome *outcome, void *user) {
    struct told *told = user;
    REQUIRE(own == worker);
    told->times++, told->status = outcome->status;
    snprintf(told->text, sizeof told->text, "%s", laneway_error_text());
}

static laneway_group nested;

/* Waits for another collective, and closes the group. */
static void go_on(laneway_worker *own, const laneway_outcome *outcome, void *user) {
    SUCCEEDS(outcome->status);
    SUCCEEDS(ENDED(add(nested, user, NULL)));
    SUCCEEDS(laneway_group_close(own, nested));
    INVALID(laneway_worker_close(own), "cannot close its worker");
    nested = 0;
}

static void endings(void) {
    int32_t sums[5] = {1, 2, 3, 4, 5};
    laneway_request requests[5];
    laneway_outcome outcome;
    laneway_status status;
    struct told told = {0};
    laneway_group group = duplicate();
    const laneway_options *calling = LANEWAY_OPTIONS(.callback = note, .user = &told, .timeout_ns = 60000000000);
    /* Rank 0 is alone at first, so nothing can have ended there. */
    if (rank != 0) meet();
    for (int at = 0; at < 5; requests[at++] = request) SUCCEEDS(add(group, &sums[at], at == 1 ? calling : NULL));
    if (rank == 0) {
        REQUIRE(laneway_poll(worker, requests[2], NULL) == LANEWAY_PENDING);
        REQUIRE(laneway_test(worker, requests[3], NULL) == LANEWAY_PENDING);
        INVALID(laneway_wait(worker, requests[1], NULL), "has a callback");
        INVALID(laneway_detach(worker, requests[1]), "has a callback");
    }
    SUCCEEDS(laneway_detach(worker, requests[0]));
    SUCCEEDS(laneway_group_close(worker, group));
    if (rank == 0) meet();

    while ((status = laneway_poll(worker, requests[2], &outcome)) == LANEWAY_PENDING) {}
    REQUIRE(status == LANEWAY_OK && outcome.status == LANEWAY_OK);
    while ((status = laneway_test(worker, requests[3], NULL)) == LANEWAY_PENDING) {
        laneway_worker_wait(worker, LANEWAY_FOREVER);
    }
    SUCCEEDS(status);
    SUCCEEDS(laneway_wait(worker, requests[4], NULL));
    while (!told.times || sums[0] != RANKS) laneway_worker_wait(worker, 1000000);
    REQUIRE(told.times == 1 && told.status == LANEWAY_OK);
    for (int at = 0; at < 5; at++) {
        REQUIRE(sums[at] == RANKS * (at + 1));
        INVALID(laneway_wait(worker, requests[at], NULL), "may have ended");
        INVALID(laneway_cancel(worker, requests[at]), "may have ended");
    }

    nested = duplicate();
    SUCCEEDS(add(nested, &sums[0], LANEWAY_OPTIONS(.callback = go_on, .user = &sums[0])));
    while (nested) laneway_worker_wait(worker, LANEWAY_FOREVER);
    REQUIRE(sums[0] == RANKS * RANKS * RANKS);
}

/* In a new group, rank 0 does `deed`. Then every rank's collectives must fail so. */
#define SPOILS(deed, status, words) \
    do { \
        laneway_group group = duplicate(); \
        meet(); \
        if (rank == 0) deed; \
        FAILS(ENDED(laneway_barrier(worker, group, NULL, &request)), status, words); \
        SUCCEEDS(laneway_group_close(worker, group)); \
    } while (0)

/* The same for a call that is refused before it starts. */
#define REFUSED(call, words) \
    SPOILS(INVALID(call, words), LANEWAY_ERROR_FAILED, "rank 0 failed: it made a wrong call: " words)

static void cancel_one(laneway_group group) {
    struct told told = {0};
    SUCCEEDS(laneway_barrier(worker, group, LANEWAY_OPTIONS(.callback = note, .user = &told), &request));
    SUCCEEDS(laneway_cancel(worker, request));
    while (!told.times) laneway_worker_wait(worker, LANEWAY_FOREVER);
    REQUIRE(told.status == LANEWAY_ERROR_FAILED && strstr(told.text, "cancelled"));
}

static void wrong_calls(void) {
    int32_t data[RANKS] = {0};
    const size_t endless[RANKS] = {1, SIZE_MAX, 1};
    REFUSED(add(group, NULL, NULL), "`input` is null");
    REFUSED(add(group, data, LANEWAY_OPTIONS(.flags = LANEWAY_FLAG_LIST)), "`options->flags` has 0x2");
    REFUSED(laneway_barrier(worker, group, NULL, NULL), "`request` is null");
    REFUSED(laneway_group_split(worker, group, 0, 0, NULL), "`part` is null");
    REFUSED(laneway_allreduce(worker, group, data, data, 1, 13, SUM, NULL, &request), "`element` is 13");
    REFUSED(laneway_allreduce(worker, group, data, data, 1, I32, 0, NULL, &request), "`reduction` is 0");

#define WRONG(call, words) SPOILS(INVALID(ENDED(call), words), LANEWAY_ERROR_INVALID, "rank 0 made a wrong call")
    WRONG(laneway_broadcast(worker, group, data, data, 1, I32, RANKS, NULL, &request), "the root is 3");
    WRONG(laneway_allreduce(worker, group, data, data + 1, 2, I32, SUM, NULL, &request), "overlap");
    WRONG(laneway_allgather(worker, group, data, data, SIZE_MAX / RANKS + 1, I32, NULL, &request), "longer than");
    WRONG(laneway_allgather_varying(worker, group, data, data, endless, I32, NULL, &request), "longer than");
}

static void failures(void) {
    int32_t number = 0;
    SPOILS(SUCCEEDS(laneway_group_abort(worker, group, "no disk")), LANEWAY_ERROR_FAILED, "rank 0 failed: no disk");
    SPOILS(FAILS(ENDED(add(group, &number, NULL)), LANEWAY_ERROR_MISMATCH, "rank 0 called allreduce (sum) of 1 i32"),
        LANEWAY_ERROR_MISMATCH, "called barrier");

    /* The others start late, so that rank 0's collectives cannot end before it gives them up. */
    laneway_group cancelled = duplicate(), late = duplicate();
    meet();
    if (rank == 0) {
        cancel_one(cancelled);
        FAILS(ENDED(add(late, &number, LANEWAY_OPTIONS(.timeout_ns = 1000000))), LANEWAY_ERROR_TIMED_OUT, "after 1ms");
    }
    meet();
    FAILS(ENDED(add(cancelled, &number, NULL)), LANEWAY_ERROR_FAILED, "rank 0 failed: it cancelled");
    FAILS(ENDED(add(late, &number, NULL)), LANEWAY_ERROR_TIMED_OUT, "rank 0 gave up");
}

/* Rank 0 closes its worker with collectives under way, which the others never start. */
static void closing(void) {
    static int32_t numbers[2];
    struct told told = {0};
    laneway_group group = duplicate();
    meet();
    if (rank == 0) {
        SUCCEEDS(add(group, &numbers[0], NULL));
        SUCCEEDS(add(group, &numbers[1], LANEWAY_OPTIONS(.callback = note, .user = &told)));
        SUCCEEDS(laneway_worker_close(worker));
        REQUIRE(told.times == 1 && told.status == LANEWAY_ERROR_FAILED && strstr(told.text, "was closed"));
        worker = NULL;
    } else {
        FAILS(ENDED(laneway_barrier(worker, world, NULL, &request)), LANEWAY_ERROR_PEER_LOST, "rank 0 is gone");
    }
}

static void everything(void) {
    splitting(), exchanged_members(), hosting(), endpoints(), endings(), wrong_calls(), failures(), closing();
}

/* A rank whose peer never comes. */
static void alone(void) {
    laneway_worker *idle;
    laneway_bytes members[2];
    laneway_group group;
    char address[32];
    free_address(address);
    SUCCEEDS(laneway_open((const char *[]){"join_timeout=200ms", "close_timeout=200ms"}, 2, &context));
    SUCCEEDS(laneway_worker_open(context, &worker));
    FAILS(laneway_group_join(worker, address, 0, 2, &group), LANEWAY_ERROR_TIMED_OUT, "rank 1");
    INVALID(laneway_group_join(worker, address, 2, 2, &group), "no rank 2");

    SUCCEEDS(laneway_worker_open(context, &idle));
    SUCCEEDS(laneway_worker_member(worker, &members[0]));
    SUCCEEDS(laneway_worker_member(idle, &members[1]));
    SUCCEEDS(laneway_group_among(worker, 1, 0, members, 2, &group));
    FAILS(laneway_group_tune(worker, group), LANEWAY_ERROR_TIMED_OUT, "`join_timeout`");
    FAILS(ENDED(laneway_barrier(worker, group, NULL, &request)), LANEWAY_ERROR_FAILED, "not all ranks tuned");
    SUCCEEDS(laneway_worker_close(idle));
    SUCCEEDS(laneway_worker_close(worker));
    SUCCEEDS(laneway_close(context));
}

int main(void) {
    run_ranks(NULL, everything);
    alarm(60);
    alone();
    return 0;
}
