/* Puts, gets, atomics and a lock, on the symmetric heap and on static data. */
#include <shmem.h>
#include <stdio.h>

enum { COUNT = 1 << 17, ROUNDS = 20 };

static long statics[COUNT], mine[COUNT], counter, guarded, lock;

static void check(int is_right, const char *what) {
    if (!is_right) {
        fprintf(stderr, "rank %d: %s is wrong\n", shmem_my_pe(), what);
        shmem_global_exit(1);
    }
}

static void pass_round(long *ring) {
    int me = shmem_my_pe(), ranks = shmem_n_pes(), next = (me + 1) % ranks, last = (me + ranks - 1) % ranks;
    for (long at = 0; at < COUNT; at++)
        mine[at] = at * ranks + me;
    shmem_long_put(ring, mine, COUNT, next);
    shmem_barrier_all();
    shmem_long_get(mine, ring, COUNT, next);
    for (long at = 0; at < COUNT; at++)
        check(ring[at] == at * ranks + last && mine[at] == at * ranks + me, "a put or a get");
    const long *direct = shmem_ptr(ring, next);
    check(!direct || direct[1] == ranks + me, "the direct pointer");
    shmem_barrier_all();
}

int main(void) {
    shmem_init();
    long *heap = shmem_malloc(sizeof statics);
    pass_round(heap);
    pass_round(statics);
    for (int round = 0; round < ROUNDS; round++) {
        shmem_long_atomic_fetch_add(&counter, 1, 0);
        shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    long total = (long)ROUNDS * shmem_n_pes();
    check(shmem_long_g(&counter, 0) == total && shmem_long_g(&guarded, 0) == total, "a count");
    printf("rank %d is right\n", shmem_my_pe());
    shmem_free(heap);
    shmem_finalize();
    return 0;
}
