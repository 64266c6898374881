/*
 * A clock for programs under valgrind, which moves on by a poll's worth whenever it is read. By the real one they are
 * so slow that a worker takes them for programs that poll rarely, and does its thorough round every time.
 */
#include <time.h>
#include <valgrind/valgrind.h>

static int tick(struct timespec *time) {
    static long nanoseconds = 1000000000;
    nanoseconds += 50;
    *time = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
    return 0;
}

/* Valgrind's patterns write `*` as Za and `_` as Zu. The second function is rustix's, where there is no vDSO. */
#define REPLACE(name) \
    int I_REPLACE_SONAME_FNNAME_ZZ(Za, name)(clockid_t clock, struct timespec *time) { return (void)clock, tick(time); }
REPLACE(clockZugettime)
REPLACE(ZaclockZugettimeZuviaZusyscallZa)
