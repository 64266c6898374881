/* Where the log goes. A logger that calls its worker against the rules makes Rust panic, and C sees an error. */
#include <sys/wait.h>
#include <unistd.h>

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

static int lines;

static void count(uint32_t level, const char *text, void *user) {
    (void)level, (void)text, (void)user, lines++;
}

/* What a new process writes to standard error with LANEWAY_LOG at `level`. It may set a logger after it has opened. */
static const char *printed(const char *level, bool sets_logger) {
    static char text[1 << 16];
    FILE *file = tmpfile();
    pid_t child = fork();
    REQUIRE(file && child >= 0);
    if (!child) {
        laneway_context *first;
        setenv("LANEWAY_LOG", level, 1), setenv("LANEWAY_NONESUCH", "1", 1), dup2(fileno(file), STDERR_FILENO);
        SUCCEEDS(laneway_open(NULL, 0, &first));
        if (sets_logger) SUCCEEDS(laneway_set_logger(LANEWAY_LOG_DEBUG, count, NULL));
        open_sides();
        _exit(sets_logger && lines == 0);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    rewind(file);
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    return text;
}

static void the_operator_turns_the_log_on(void) {
    REQUIRE(!*printed("", false));
    REQUIRE(!*printed("off", false));
    const char *text = printed("warn", false);
    REQUIRE(strstr(text, " WARN laneway: ") && strstr(text, "LANEWAY_NONESUCH") && !strstr(text, "DEBUG"));
    REQUIRE(strstr(printed("trace", false), "DEBUG"));
    text = printed("debug", true);
    REQUIRE(strstr(text, "LANEWAY_NONESUCH") && !strstr(text, "connected by"));
    REQUIRE(!*printed("off", true));
}

int main(void) {
    the_operator_turns_the_log_on();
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
