/*
 * A whole transport for Laneway, over Unix sockets. It claims frames alone, and Laneway builds every operation on them.
 *
 *     cc -O2 -shared -fPIC $(pkg-config --cflags laneway) unix.c -o liblaneway_unix.so
 *     laneway conform ./liblaneway_unix.so
 *
 * A link is a SOCK_SEQPACKET socket, and a frame is one packet. Whatever a link has to report makes its socket ready,
 * so one epoll descriptor serves both to poll and to sleep on.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <laneway_plugin.h>

enum { MAX_FRAME = 32768, MAX_LINKS = 4096, MAX_EVENTS = 8, ADDRESS_LENGTH = 16, LISTENER = MAX_LINKS };

struct packet {
    lwp_head head;
    uint8_t data[MAX_FRAME];
};

struct link {
    enum { CONNECTING, UP, DRAINING, CLOSED, REPORTED_DOWN } state;
    int socket;
    uint8_t peer[ADDRESS_LENGTH];
    size_t held; /* The size of the packet in `out` while the socket has no room for it, else 0. */
    struct packet out;
};

struct port {
    int epoll, listener, send_buffer;
    uint8_t address[ADDRESS_LENGTH]; /* Random, so that it names no port on another host. */
    struct link *links[MAX_LINKS];
    lwp_link_id ended[MAX_EVENTS]; /* The last poll reported these down, and the next frees their numbers. */
    size_t ended_count;
    struct packet in[MAX_EVENTS]; /* What the last poll's frames point to. */
};

/* Errors */

static _Thread_local char error_text[128];

static lwp_status fail(lwp_status code, const char *doing, int cause) {
    snprintf(error_text, sizeof error_text, "cannot %s: %s", doing, strerror(cause));
    return code;
}

static lwp_bytes last_error(void) {
    return (lwp_bytes){(const uint8_t *)error_text, strlen(error_text)};
}

/* The device */

static lwp_array settings(void) {
    static const lwp_setting all[] = {{
        .name = LWP_TEXT("send_buffer"),
        .kind = LWP_SETTING_KIND_SIZE,
        .default_ = LWP_TEXT("256KiB"),
        .help = LWP_TEXT("How much the kernel queues for each link."),
    }};
    return (lwp_array)LWP_ARRAY_OF(all);
}

static const lwp_capability capabilities[] = {{
    .operation = LWP_OPERATION_FRAMES,
    .source = LWP_CLASS_HOST,
    .destination = LWP_CLASS_HOST,
    .max_size = MAX_FRAME,
    .alignment = 1,
    .max_list = 1,
    .latency_ns = 2000,
    .overhead_ns = 1000,
    .bandwidth_gbs = 4,
}};

/* The domain is only the value of the setting. */
static lwp_status discover(const lwp_host *host, lwp_array values, lwp_device *devices, size_t stride, size_t *count) {
    uint64_t wanted = LWP_AT(const lwp_value, values.first, values.stride, 0)->number;
    int *send_buffer = malloc(sizeof *send_buffer);
    if (!send_buffer) return fail(LWP_CODE_EXHAUSTED, "open the device", ENOMEM);
    if (wanted < MAX_FRAME) host->log(LWP_LEVEL_WARN, (lwp_bytes)LWP_TEXT("unix.send_buffer is raised to one frame"));
    *send_buffer = wanted < MAX_FRAME ? MAX_FRAME : wanted > INT_MAX ? INT_MAX : (int)wanted;
    *LWP_AT(lwp_device, devices, stride, 0) = (lwp_device){
        .domain = send_buffer,
        .name = LWP_TEXT("sockets"),
        .flags = LWP_DEVICE_FLAGS_SAME_HOST,
        .poll_ns = 150,
        .capabilities = LWP_ARRAY_OF(capabilities),
    };
    *count = 1;
    return LWP_DONE;
}

/* Ports */

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* A name in the abstract namespace, which leaves no file behind. */
static struct sockaddr_un socket_name(const uint8_t *address) {
    struct sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = "\0laneway-unix-"};
    memcpy(name.sun_path + 16, address, ADDRESS_LENGTH);
    return name;
}

static int watch(const struct port *port, int how, int socket, lwp_link_id id, uint32_t events) {
    return epoll_ctl(port->epoll, how, socket, &(struct epoll_event){.events = events, .data.u32 = id});
}

static void free_link(struct port *port, lwp_link_id id) {
    /* A forked child may hold the socket too, so closing alone would neither unwatch it nor tell the peer. */
    watch(port, EPOLL_CTL_DEL, port->links[id]->socket, id, 0);
    shutdown(port->links[id]->socket, SHUT_RDWR);
    close(port->links[id]->socket);
    free(port->links[id]);
    port->links[id] = NULL;
}

static void close_port(lwp_handle handle) {
    struct port *port = handle;
    for (lwp_link_id id = 0; id < MAX_LINKS; id++)
        if (port->links[id]) free_link(port, id);
    close(port->listener);
    close(port->epoll);
    free(port);
}

static lwp_status open_port(lwp_handle domain, lwp_handle *opened) {
    struct port *port = calloc(1, sizeof *port);
    if (!port) return fail(LWP_CODE_EXHAUSTED, "open a port", ENOMEM);
    port->send_buffer = *(const int *)domain;
    port->epoll = epoll_create1(EPOLL_CLOEXEC);
    port->listener = new_socket();
    bool is_open = port->epoll >= 0 && port->listener >= 0 && getrandom(port->address, ADDRESS_LENGTH, 0) > 0;
    struct sockaddr_un name = socket_name(port->address);
    if (!is_open || bind(port->listener, (struct sockaddr *)&name, sizeof name) || listen(port->listener, SOMAXCONN) ||
        watch(port, EPOLL_CTL_ADD, port->listener, LISTENER, EPOLLIN)) {
        lwp_status status = fail(LWP_CODE_EXHAUSTED, "open a port", errno);
        close_port(port);
        return status;
    }
    *opened = port;
    return LWP_DONE;
}

static lwp_bytes address(lwp_handle handle) {
    return (lwp_bytes){((struct port *)handle)->address, ADDRESS_LENGTH};
}

static int32_t descriptor(lwp_handle handle) {
    return ((struct port *)handle)->epoll;
}

/* No frame waits for a burst to end, and the descriptor is always up to date. */
static lwp_status arm(lwp_handle handle, uint64_t *deadline_ns) {
    (void)handle, (void)deadline_ns;
    return LWP_DONE;
}

/* Links */

/* Gives a socket the lowest free number, or closes it. */
static lwp_status add_link(struct port *port, int socket, uint32_t events, lwp_link_id *added) {
    if (socket < 0) return fail(LWP_CODE_EXHAUSTED, "open a socket", errno);
    lwp_link_id id = 0;
    while (id < MAX_LINKS && port->links[id]) id++;
    struct link *link = id < MAX_LINKS ? calloc(1, sizeof *link) : NULL;
    if (!link || watch(port, EPOLL_CTL_ADD, socket, id, events)) {
        lwp_status status = fail(LWP_CODE_EXHAUSTED, "add a link", id < MAX_LINKS ? errno : EMFILE);
        free(link);
        close(socket);
        return status;
    }
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &port->send_buffer, sizeof port->send_buffer);
    link->socket = socket;
    port->links[*added = id] = link;
    return LWP_DONE;
}

/* A socket that is not connected counts as ready, so polls go on trying while the peer's backlog is full. */
static lwp_status connect_link(lwp_handle handle, lwp_bytes peer, lwp_link_id *id) {
    struct port *port = handle;
    if (peer.length != ADDRESS_LENGTH) return fail(LWP_CODE_INVALID, "read the peer's address", EINVAL);
    lwp_status status = add_link(port, new_socket(), EPOLLOUT, id);
    if (status == LWP_DONE) memcpy(port->links[*id]->peer, peer.data, ADDRESS_LENGTH);
    return status;
}

/* Packets that the kernel has taken are in the peer's queue already, so only a held one needs waiting for. */
static void close_link(lwp_handle handle, lwp_link_id id, uint32_t graceful) {
    struct link *link = ((struct port *)handle)->links[id];
    if (!link || link->state >= CLOSED) return;
    link->state = graceful && link->held ? DRAINING : CLOSED;
    if (link->state == CLOSED) shutdown(link->socket, SHUT_RDWR);
}

/* Frames */

static lwp_status reserve(lwp_handle handle, lwp_link_id id, size_t wanted, lwp_span *room) {
    struct link *link = ((struct port *)handle)->links[id];
    if (!link || link->state > UP) return fail(LWP_CODE_LINK_DOWN, "send", ENOTCONN);
    if (link->held || link->state == CONNECTING) return LWP_BUSY;
    *room = (lwp_span){link->out.data, wanted < MAX_FRAME ? wanted : MAX_FRAME};
    return LWP_DONE;
}

/* After a failure the packet stays held, and the link goes down once the frames that have arrived are read. */
static bool send_held(struct link *link) {
    if (send(link->socket, &link->out, link->held, MSG_NOSIGNAL) >= 0) link->held = 0;
    else if (errno != EAGAIN) shutdown(link->socket, SHUT_RDWR);
    return !link->held;
}

static lwp_status commit(lwp_handle handle, lwp_link_id id, lwp_head head, size_t length, uint32_t may_hold) {
    (void)may_hold;
    struct port *port = handle;
    struct link *link = port->links[id];
    link->out.head = head;
    link->held = sizeof head + length;
    if (send_held(link)) return LWP_DONE;
    watch(port, EPOLL_CTL_MOD, link->socket, id, EPOLLIN | EPOLLOUT);
    return LWP_PENDING;
}

/* Polling */

static lwp_event end_link(struct port *port, lwp_link_id id, int16_t code, const char *why) {
    port->links[id]->state = REPORTED_DOWN;
    port->ended[port->ended_count++] = id;
    lwp_bytes text = {(const uint8_t *)why, strlen(why)};
    return (lwp_event){.kind = LWP_EVENT_LINK_DOWN, .status = code, .link = id, .data = text};
}

static lwp_event accept_link(struct port *port) {
    lwp_link_id id;
    int socket = accept4(port->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (add_link(port, socket, EPOLLIN, &id) != LWP_DONE) return (lwp_event){0};
    port->links[id]->state = UP;
    return (lwp_event){.kind = LWP_EVENT_ACCEPTED, .link = id, .data = LWP_TEXT("this host")};
}

/* Takes one step on a link whose socket is ready. An event of kind 0 says that there is nothing to report. */
static lwp_event serve(struct port *port, lwp_link_id id, struct packet *in) {
    struct link *link = port->links[id];
    if (link->state == CLOSED) return end_link(port, id, LWP_CODE_LINK_DOWN, "this side closed the link");
    if (link->state == CONNECTING) {
        struct sockaddr_un name = socket_name(link->peer);
        if (connect(link->socket, (struct sockaddr *)&name, sizeof name) == 0) {
            link->state = UP;
            watch(port, EPOLL_CTL_MOD, link->socket, id, EPOLLIN);
            return (lwp_event){.kind = LWP_EVENT_LINK_UP, .link = id};
        }
        if (errno == EAGAIN) return (lwp_event){0};
        return end_link(port, id, LWP_CODE_UNREACHABLE, "no such port on this host");
    }
    if (link->held && send_held(link)) {
        watch(port, EPOLL_CTL_MOD, link->socket, id, EPOLLIN);
        if (link->state == DRAINING) close_link(port, id, true);
        return (lwp_event){.kind = LWP_EVENT_SENT, .link = id, .value = 1};
    }
    ssize_t size = recv(link->socket, in, sizeof *in, 0);
    /* A peer that closed with input unread causes one ECONNRESET, and its packets follow that. */
    if (size < 0 && (errno == EAGAIN || errno == ECONNRESET)) return (lwp_event){0};
    if (size < (ssize_t)sizeof in->head) return end_link(port, id, LWP_CODE_LINK_DOWN, "the peer closed the link");
    if (link->state == DRAINING) return (lwp_event){0};
    lwp_bytes data = {in->data, (size_t)size - sizeof in->head};
    return (lwp_event){.kind = LWP_EVENT_FRAME, .link = id, .head = in->head, .data = data};
}

/* A poll always has room for MAX_EVENTS, and every check here is cheap enough to make each time. */
static lwp_status poll_port(lwp_handle handle, lwp_event *events, size_t stride, uint32_t capacity, uint32_t thorough) {
    (void)capacity, (void)thorough;
    struct port *port = handle;
    while (port->ended_count) free_link(port, port->ended[--port->ended_count]);
    struct epoll_event ready[MAX_EVENTS];
    int count = 0, found = epoll_wait(port->epoll, ready, MAX_EVENTS, 0);
    for (int at = 0; at < found; at++) {
        lwp_link_id id = ready[at].data.u32;
        lwp_event event = id == LISTENER ? accept_link(port) : serve(port, id, &port->in[at]);
        if (event.kind) *LWP_AT(lwp_event, events, stride, count++) = event;
    }
    return count;
}

static const lwp_table table = {
    LWP_TABLE_HEAD(unix),
    .settings = settings,
    .last_error = last_error,
    .discover = discover,
    .close_domain = free,
    .open_port = open_port,
    .close_port = close_port,
    .poll = poll_port,
    .descriptor = descriptor,
    .arm = arm,
    .address = address,
    .connect = connect_link,
    .close = close_link,
    .reserve = reserve,
    .commit = commit,
};

LWP_EXPORT(unix, table)
