/* The logger hears warnings. One that calls its worker against the rules makes Rust panic, and C sees an error. */
#include "rig.h"

static laneway_status reentered;

static void logger(uint32_t level, const char *text, void *user) {
    REQUIRE(level <= LANEWAY_LOG_DEBUG && user == &reentered);
    printf("%u %s\n", level, text);
    if (near.worker && laneway_progress(near.worker) == LANEWAY_ERROR_FAILED) {
        REQUIRE(strstr(laneway_error_text(), "panicked"));
        reentered++;
    }
}

int main(void) {
    INVALID(laneway_set_logger(9, logger, NULL), "level");
    SUCCEEDS(laneway_set_logger(LANEWAY_LOG_DEBUG, logger, &reentered));
    INVALID(laneway_set_logger(LANEWAY_LOG_DEBUG, logger, &reentered), "already");
    open_sides();
    laneway_request request;
    SUCCEEDS(laneway_lost(near.worker, near.peer, NULL, &request));
    SUCCEEDS(laneway_abort(far.worker, far.peer));
    REQUIRE(finish(near, request).status == LANEWAY_ERROR_PEER_LOST && reentered > 0);
    close_sides();
    return 0;
}
