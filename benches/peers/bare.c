/*
 * What the machine can do with no library in the way: no matching, no requests and no second peer. BARE_WAY is one of
 *
 *     ring      two copies, through shared slots that each hold their own flag
 *     streamed  the same, with stores that bypass the sender's cache on x86-64
 *     pull      one copy, by the receiver's process_vm_readv
 *     split     one copy, of which the receiver pulls half while the sender pushes the rest
 *     socket    TCP on loopback, straight between the buffers
 *     roomy     the same, with a send buffer that the kernel sizes
 *     batched   TCP through a buffer at each side, so that a system call moves many messages
 *
 * A send returns once its buffer is free, and a receive happens as it is finished. So tag_bibw cannot run.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/uio.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

typedef struct iovec Request;
#include "driver.h"

enum { RING_BYTES = 256 << 10, MOST_SLOTS = 1024, CHUNK = 8 << 10, BATCH = 64 << 10 };

static enum { RING, STREAMED, PULL, SPLIT, SOCKET, ROOMY, BATCHED, WAYS } way;
static const char *const NAMES[WAYS] = {"ring", "streamed", "pull", "split", "socket", "roomy", "batched"};

typedef struct {
    _Alignas(128) atomic_long count;
    char *address;
} Line;

/* What one side sends. */
static struct Flow {
    Line consumed, offered, wanted, pushed, pulled;
    char ring[2 * RING_BYTES];
} *ours, *theirs;

/* A slot is a flag, and from `data_at` on its data. */
static size_t stride, data_at;
static long ring_slots, written, room, taken, offers, wants;
static pid_t peer;
static int connection;
static char held[BATCH], ahead[BATCH];
static size_t held_length, ahead_start, ahead_end;

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static inline void await(atomic_long *word, long count) {
    while (atomic_load_explicit(word, memory_order_acquire) < count) {}
}

static inline void publish(atomic_long *word, long count) { atomic_store_explicit(word, count, memory_order_release); }

static inline atomic_long *ring_slot(struct Flow *flow, long number) {
    return (atomic_long *)(flow->ring + (number & (ring_slots - 1)) * stride);
}

static inline void copy(void *into, const void *from, size_t length) {
    if (length == 8) memcpy(into, from, 8);
    else if (length) memcpy(into, from, length);
}

static void stream(char *into, const char *from, size_t length) {
    size_t done = 0;
#ifdef __x86_64__
    for (; done + 16 <= length; done += 16) {
        _mm_stream_si128((void *)(into + done), _mm_loadu_si128((const void *)(from + done)));
    }
    _mm_sfence();
#endif
    copy(into + done, from + done, length - done);
}

static inline void ring_send(const char *from, size_t length) {
    size_t done = 0;
    do {
        size_t part = least(length - done, CHUNK);
        while (written == room) room = atomic_load(&ours->consumed.count) + ring_slots;
        atomic_long *flag = ring_slot(ours, written++);
        if (way == STREAMED) stream((char *)flag + data_at, from + done, part);
        else copy((char *)flag + data_at, from + done, part);
        publish(flag, written);
        done += part;
    } while (done < length);
}

static inline void ring_receive(char *into, size_t length) {
    size_t done = 0;
    do {
        size_t part = least(length - done, CHUNK);
        atomic_long *flag = ring_slot(theirs, taken++);
        await(flag, taken);
        copy(into + done, (char *)flag + data_at, part);
        if ((taken & (ring_slots / 4 - 1)) == 0) publish(&theirs->consumed.count, taken);
        done += part;
    } while (done < length);
}

static void offer(char *from, size_t length) {
    ours->offered.address = from;
    publish(&ours->offered.count, ++offers);
    if (way == SPLIT) {
        await(&ours->wanted.count, offers);
        struct iovec here = {from + length / 2, length - length / 2};
        struct iovec there = {ours->wanted.address + length / 2, here.iov_len};
        NEED(process_vm_writev(peer, &here, 1, &there, 1, 0) == (ssize_t)here.iov_len);
        publish(&ours->pushed.count, offers);
    }
    await(&ours->pulled.count, offers);
}

static void fetch(char *into, size_t length) {
    theirs->wanted.address = into;
    publish(&theirs->wanted.count, ++wants);
    await(&theirs->offered.count, wants);
    struct iovec here = {into, way == SPLIT ? length / 2 : length}, there = {theirs->offered.address, here.iov_len};
    NEED(process_vm_readv(peer, &here, 1, &there, 1, 0) == (ssize_t)here.iov_len);
    publish(&theirs->pulled.count, wants);
    if (way == SPLIT) await(&theirs->pushed.count, wants);
}

/* The bytes that a call on the socket moved. */
static size_t moved(ssize_t answer) {
    NEED(answer > 0 || (answer < 0 && errno == EAGAIN));
    return answer > 0 ? answer : 0;
}

static void socket_send(const char *from, size_t length) {
    for (size_t done = 0; done < length;) done += moved(send(connection, from + done, length - done, MSG_DONTWAIT));
}

static void socket_receive(char *into, size_t length) {
    for (size_t done = 0; done < length;) done += moved(recv(connection, into + done, length - done, MSG_DONTWAIT));
}

static void flush(void) { socket_send(held, held_length), held_length = 0; }

static inline void batched_send(const char *from, size_t length) {
    if (held_length + length > BATCH) flush();
    copy(held + held_length, from, length), held_length += length;
}

static inline void batched_receive(char *into, size_t length) {
    if (held_length) flush();
    for (size_t done = 0, part; done < length; done += part, ahead_start += part) {
        if (ahead_start == ahead_end) ahead_start = 0, ahead_end = moved(recv(connection, ahead, BATCH, MSG_DONTWAIT));
        copy(into + done, ahead + ahead_start, part = least(length - done, ahead_end - ahead_start));
    }
}

/* With the options that serve Laneway's tcp best within a host. */
static void connect_on_loopback(int ends[2]) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof at;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1, buffer = 128 << 10;
    NEED(!bind(listener, (void *)&at, length) && !listen(listener, 1) && !getsockname(listener, (void *)&at, &length));
    NEED(!connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), (void *)&at, length));
    NEED((ends[1] = accept(listener, NULL, NULL)) >= 0);
    for (int end = 0; end < 2; end++) {
        NEED(!setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
        NEED(!setsockopt(ends[end], IPPROTO_TCP, TCP_CONGESTION, "reno", 4));
        NEED(way == ROOMY || !setsockopt(ends[end], SOL_SOCKET, SO_SNDBUF, &buffer, sizeof buffer));
    }
}

static void launch(void) {
    const char *name = getenv("BARE_WAY");
    while (name && way < WAYS && strcmp(name, NAMES[way])) way++;
    NEED(way < WAYS && threads == 1 && test != BOTH_WAYS && (way != BATCHED || size <= BATCH));
    data_at = way == STREAMED ? 64 : sizeof(long);
    stride = (data_at + least(size, CHUNK) + 63) / 64 * 64;
    for (ring_slots = MOST_SLOTS; ring_slots * least(size, CHUNK) > RING_BYTES;) ring_slots /= 2;
    struct Flow *flows = mmap(NULL, 2 * sizeof *flows, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    NEED(flows != MAP_FAILED);
    int ends[2] = {-1, -1};
    if (way >= SOCKET) connect_on_loopback(ends);
    fork_follower();
    ours = &flows[side], theirs = &flows[!side], connection = ends[side];
}

static void join(int thread) {
    pid_t own = getpid();
    swap(thread, &own, sizeof own, &peer, sizeof peer);
    /* Where Yama keeps a child from its parent's memory. */
    prctl(PR_SET_PTRACER, peer);
}

/* A socket cannot carry the barrier's empty message, so it carries this. */
static char filler;

static inline bool start_send(void *from, size_t length, int tag, Request *request) {
    (void)tag, (void)request;
    if (way < PULL || (way < SOCKET && !length)) ring_send(from, length);
    else if (way < SOCKET) offer(from, length);
    else (way < BATCHED ? socket_send : batched_send)(length ? from : &filler, length ? length : 1);
    return false;
}

static inline void start_receive(void *into, size_t length, int tag, Request *request) {
    (void)tag;
    *request = (Request){into, length};
}

static inline void finish(Request *request) {
    size_t length = request->iov_len;
    if (way < PULL || (way < SOCKET && !length)) ring_receive(request->iov_base, length);
    else if (way < SOCKET) fetch(request->iov_base, length);
    else (way < BATCHED ? socket_receive : batched_receive)(length ? request->iov_base : &filler, length ? length : 1);
}

static void leave(void) {}
