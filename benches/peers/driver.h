/*
 * The tests of `laneway perf`, loop for loop, for any library:
 *
 *     PROGRAM tag_lat|tag_bw|tag_bibw SIZE ITERATIONS READ ROTATE CPU,...
 *
 * READ is 0 or 1, and ROTATE is in bytes. The first half of the CPUs is for the leader's threads, and the rest for the
 * follower's. With DRIVER_PACED set, each window of tag_bw waits until its receives are posted. That is more work, but
 * spares a library without flow control from being flooded. DRIVER_WINDOW is a power of two to use as the window.
 *
 * A file that defines HAS_OPERATIONS also takes am_, stream_, put_, get_ and fadd_ in place of tag_. Bytes then go the same
 * way: a put is the send, with nothing to receive, and a get or a fetch-and-add of zero is the receive, with nothing to send.
 *
 * A file that includes this defines `Request` before it, and the functions declared below after it.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NEED(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #holds), _exit(1)))

enum { WINDOW = 32, WIDEST = 256, LAPS = 1 << 16, MOST_THREADS = 64, DATA_TAG = 1, BARRIER_TAG = 2 };

/* 0 leads and prints, and 1 follows. */
static int side;
static int threads;
static size_t size;
static enum { TAG, ACTIVE, STREAM, PUT, GET, FETCH_ADD } operation;

/* Makes the two processes, and sets `side`. */
static void launch(void);
/* Connects the calling thread to its partner. */
static void join(int thread);
/* Starts a send, and says whether it is still under way. */
static inline bool start_send(void *from, size_t length, int tag, Request *request);
static inline void start_receive(void *into, size_t length, int tag, Request *request);
static inline void finish(Request *request);
/* Ends the library's use. Each thread has finished. */
static void leave(void);

#ifdef HAS_OPERATIONS
/* Opens a buffer to the partner, and learns of its own. Active messages land in it. */
static void expose(int thread, void *buffer, size_t length);
/* Like `start_send` and `start_receive`, by the test's operation. The partner's buffer is used at `offset`. */
static inline bool start_output(void *from, size_t offset, Request *request);
static inline void start_input(void *into, size_t offset, Request *request);
/* Waits until the puts so far are in place. */
static void flush(void);
#endif

static enum { LATENCY, ONE_WAY, BOTH_WAYS } test;
static long iterations;
static bool reads, is_paced;
static size_t slots = 1;
static long window = WINDOW;
static int cpus[2 * MOST_THREADS], lines[MOST_THREADS][2];
static pthread_barrier_t abreast;

typedef struct {
    pthread_t id;
    int thread;
    unsigned char *outgoing, *incoming;
    uint64_t laps[LAPS];
    double seconds, latency_us;
} Player;

static void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    NEED(!sched_setaffinity(0, sizeof set, &set));
}

/* The leader would otherwise spin for ever. */
static void on_followers_end(int signal, siginfo_t *end, void *context) {
    (void)signal, (void)context;
    if (end->si_status) _exit(1);
}

/* A `launch` for a library without a launcher. It leaves a line between each pair of threads, for `swap`. */
static inline void fork_follower(void) {
    for (int thread = 0; thread < threads; thread++) NEED(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines[thread]));
    struct sigaction watch = {.sa_sigaction = on_followers_end, .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    NEED(!sigaction(SIGCHLD, &watch, NULL));
    pid_t child = fork();
    NEED(child >= 0);
    side = child == 0;
    if (side) NEED(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    for (int thread = 0; thread < threads; thread++) close(lines[thread][!side]);
    pin(cpus[side * threads]);
}

/* Exchanges a packet with the partner, and returns the length of the partner's. */
static inline size_t swap(int thread, const void *ours, size_t length, void *theirs, size_t room) {
    NEED(write(lines[thread][side], ours, length) > 0);
    ssize_t got = read(lines[thread][side], theirs, room);
    NEED(got > 0);
    return got;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline uint64_t ticks(void) {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return now() * 1e9;
#endif
}

static inline unsigned char *slot(unsigned char *buffer, long message) { return buffer + (message & (slots - 1)) * size; }

static inline bool send_message(Player *player, long message, Request *request) {
    unsigned char *from = slot(player->outgoing, message);
#ifdef HAS_OPERATIONS
    if (operation != TAG) return start_output(from, from - player->outgoing, request);
#endif
    return start_send(from, size, DATA_TAG, request);
}

static inline void post(Player *player, long message, Request *request) {
    unsigned char *into = slot(player->incoming, message);
#ifdef HAS_OPERATIONS
    if (operation != TAG) return start_input(into, into - player->incoming, request);
#endif
    start_receive(into, size, DATA_TAG, request);
}

static inline void complete(Player *player, long message, Request *request) {
    finish(request);
    if (!reads) return;
    const unsigned char *bytes = slot(player->incoming, message);
    uint64_t sum = 0, word;
    for (size_t at = 0; at < size / 8; at++) memcpy(&word, bytes + 8 * at, 8), sum += word;
    for (size_t at = size / 8 * 8; at < size; at++) sum += bytes[at];
    __asm__ volatile("" : : "r"(sum));
}

static void barrier(void) {
    Request arrived, sent;
#ifdef HAS_OPERATIONS
    if (operation == PUT) flush();
#endif
    start_receive(NULL, 0, BARRIER_TAG, &arrived);
    if (start_send(NULL, 0, BARRIER_TAG, &sent)) finish(&sent);
    finish(&arrived);
}

static void ping(Player *player, long count) {
    Request sent, posted;
    uint64_t last = ticks();
    for (long message = 0; message < count; message++) {
        bool is_pending = send_message(player, message, &sent);
        post(player, message, &posted);
        if (is_pending) finish(&sent);
        complete(player, message, &posted);
        uint64_t tick = ticks();
        player->laps[message % LAPS] = tick - last, last = tick;
    }
}

static void pong(Player *player, long count) {
    Request sent, posted;
    post(player, 0, &posted);
    for (long message = 0; message < count; message++) {
        complete(player, message, &posted);
        bool is_pending = send_message(player, message, &sent);
        if (message + 1 < count) post(player, message + 1, &posted);
        if (is_pending) finish(&sent);
    }
}

/* A send that completes as it is started takes no place in the window. */
static void issue(Player *player, long count) {
    Request pending[WIDEST];
    unsigned long started = 0, finished = 0;
    for (long message = 0; message < count; message++) {
        started += send_message(player, message, &pending[started % WIDEST]);
        if (started - finished == (unsigned long)window) finish(&pending[finished++ % WIDEST]);
    }
    while (finished < started) finish(&pending[finished++ % WIDEST]);
}

static void absorb(Player *player, long count) {
    Request posted[WIDEST];
    for (long message = 0; message < count && message < window; message++) post(player, message, &posted[message]);
    for (long message = 0; message < count; message++) {
        Request *request = &posted[message & (window - 1)];
        complete(player, message, request);
        if (message + window < count) post(player, message + window, request);
    }
}

static void in_windows(Player *player, long count) {
    Request posted[WIDEST], sent[WIDEST];
    bool sends = test == BOTH_WAYS || side == 0, receives = test == BOTH_WAYS || side == 1;
    for (long first = 0; first < count; first += window) {
        int width = count - first < window ? count - first : window, pending = 0;
        for (int at = 0; receives && at < width; at++) post(player, first + at, &posted[at]);
        if (is_paced) barrier();
        for (int at = 0; sends && at < width; at++) pending += send_message(player, first + at, &sent[pending]);
        for (int at = 0; receives && at < width; at++) complete(player, first + at, &posted[at]);
        for (int at = 0; at < pending; at++) finish(&sent[at]);
    }
}

static int by_value(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* The clock runs until the other side says that it has everything. */
static void run(Player *player, long count) {
    pthread_barrier_wait(&abreast);
    barrier();
    double start = now();
    uint64_t first = ticks();
    if (test == LATENCY) (side ? pong : ping)(player, count);
    else if (test == ONE_WAY && !is_paced) (side ? absorb : issue)(player, count);
    else in_windows(player, count);
    barrier();
    player->seconds = now() - start;
    double tick = player->seconds / (ticks() - first);
    player->latency_us = player->seconds / count * 1e6;
    if (test != LATENCY || side == 1) return;
    long laps = count < LAPS ? count : LAPS;
    qsort(player->laps, laps, sizeof *player->laps, by_value);
    player->latency_us = player->laps[laps / 2] * tick / 2 * 1e6;
}

static unsigned char *allocate(bool is_used) {
    void *buffer;
    NEED(!posix_memalign(&buffer, 4096, is_used ? slots * size : 1));
    explicit_bzero(buffer, is_used ? slots * size : 1);
    return buffer;
}

static inline unsigned char pattern(size_t at) { return (uint32_t)at * 0x9e3779b1u >> 24 | 1; }

static void *play(void *argument) {
    Player *player = argument;
    pin(cpus[side * threads + player->thread]);
    join(player->thread);
    bool sends = test != ONE_WAY || side == 0, receives = test != ONE_WAY || side == 1;
    size_t used = ((size_t)iterations < slots ? (size_t)iterations : slots) * size;
    unsigned char *outgoing = player->outgoing = allocate(sends), *incoming = player->incoming = allocate(receives);
    memset(player->laps, 1, sizeof player->laps);
    for (size_t at = 0; sends && at < used; at++) outgoing[at] = pattern(at);
#ifdef HAS_OPERATIONS
    bool is_read = operation == GET || operation == FETCH_ADD;
    if (operation != TAG) expose(player->thread, is_read ? outgoing : incoming, (is_read ? sends : receives) ? slots * size : 1);
#endif

    barrier();
    if (iterations >= 10) run(player, iterations / 10);
    /* Or what the warm-up left would pass for the data of the timed run. */
    for (size_t at = 0; receives && at < used; at += 1024) incoming[at] = 0;
    run(player, iterations);
    unsigned char wrong = 0;
    for (size_t at = 0; receives && at < used; at++) wrong |= incoming[at] ^ pattern(at);
    NEED(!wrong);
    return NULL;
}

static void read_arguments(int count, char **arguments) {
    NEED(count == 7);
    static const char *const prefixes[] = {"tag_", "am_", "stream_", "put_", "get_", "fadd_"};
    while (strncmp(arguments[1], prefixes[operation], strlen(prefixes[operation]))) NEED(operation++ < FETCH_ADD);
#ifndef HAS_OPERATIONS
    NEED(operation == TAG);
#endif
    test = strstr(arguments[1], "_lat") ? LATENCY : strstr(arguments[1], "_bw") ? ONE_WAY : BOTH_WAYS;
    const char *width = getenv("DRIVER_WINDOW");
    if (width) window = atol(width);
    NEED(window > 0 && window <= WIDEST && !(window & (window - 1)));
    size = atol(arguments[2]), iterations = atol(arguments[3]), reads = atoi(arguments[4]);
    is_paced = getenv("DRIVER_PACED");
    int listed = 0;
    for (char *cpu = strtok(arguments[6], ","); cpu && listed < 2 * MOST_THREADS; cpu = strtok(NULL, ",")) {
        cpus[listed++] = atoi(cpu);
    }
    threads = listed / 2;
    NEED(size > 0 && iterations > 0 && threads > 0);
    while (slots < atol(arguments[5]) / size || (reads && test != LATENCY && slots < (size_t)window)) slots *= 2;
}

int main(int count, char **arguments) {
    static Player players[MOST_THREADS];
    read_arguments(count, arguments);
    launch();
    NEED(!pthread_barrier_init(&abreast, NULL, threads));
    for (int thread = 1; thread < threads; thread++) {
        players[thread].thread = thread;
        NEED(!pthread_create(&players[thread].id, NULL, play, &players[thread]));
    }
    play(&players[0]);
    double seconds = players[0].seconds;
    for (int thread = 1; thread < threads; thread++) {
        NEED(!pthread_join(players[thread].id, NULL));
        if (players[thread].seconds > seconds) seconds = players[thread].seconds;
    }
    leave();
    int status;
    if (side == 0 && lines[0][0]) NEED(wait(&status) > 0 && status == 0);
    double messages = (double)iterations * threads * (test == ONE_WAY ? 1 : 2);
    if (side == 0) printf("{\"latency_us\": %g, \"rate_mps\": %g}\n", players[0].latency_us, messages / seconds / 1e6);
    return 0;
}
