/*
 * A clock for programs under valgrind. By the real one they are so slow that a worker takes them for programs that poll
 * rarely, and polls every port each time. This one moves on by a round's worth, 32 operations of 50 ns, whenever the
 * program yields, and by a nanosecond whenever it is read.
 */
#include <time.h>
#include <valgrind/valgrind.h>

static long nanoseconds = 1000000000;

static int tick(struct timespec *time) {
    nanoseconds++;
    *time = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
    return 0;
}

/* Valgrind's patterns write `*` as Za and `_` as Zu. The second function is rustix's, where there is no vDSO. */
#define REPLACE(name) \
    int I_REPLACE_SONAME_FNNAME_ZZ(Za, name)(clockid_t clock, struct timespec *time) { return (void)clock, tick(time); }
REPLACE(clockZugettime)
REPLACE(ZaclockZugettimeZuviaZusyscallZa)

int I_REPLACE_SONAME_FNNAME_ZZ(Za, schedZuyield)(void) { return nanoseconds += 32 * 50, 0; }
