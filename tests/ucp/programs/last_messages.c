/* A sender closes gracefully and exits while its slower receiver still sends to it. Every message must arrive. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { COUNT = 300, LENGTH = 64 << 10, UNREAD = COUNT };

static ucp_worker_h worker;
static const ucp_request_param_t plain;
static char buffer[COUNT + LENGTH];

static void need(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "cannot %s\n", what);
        _exit(1);
    }
}

static int succeeds(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request))
        return request == NULL;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status == UCS_OK;
}

static ucp_ep_h meet(int socket) {
    static char theirs[4096];
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)theirs};
    ucp_context_h context;
    ucp_address_t *ours;
    size_t length;
    ucp_ep_h peer;
    need(ucp_init(&wanted, NULL, &context) == UCS_OK, "start");
    need(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK, "make a worker");
    need(ucp_worker_get_address(worker, &ours, &length) == UCS_OK, "get an address");
    need(write(socket, ours, length) > 0 && read(socket, theirs, sizeof theirs) > 0, "exchange addresses");
    need(ucp_ep_create(worker, &params, &peer) == UCS_OK, "connect");
    return peer;
}

static void send_and_leave(ucp_ep_h peer) {
    static void *sends[COUNT];
    for (int at = 0; at < COUNT; at++)
        sends[at] = ucp_tag_send_nbx(peer, buffer + at, LENGTH, at, &plain);
    for (int at = 0; at < COUNT; at++)
        need(succeeds(sends[at]), "send");
    need(succeeds(ucp_ep_close_nbx(peer, &plain)), "close");
    _exit(0);
}

int main(void) {
    static char received[LENGTH];
    int sockets[2], status;
    for (size_t at = 0; at < sizeof buffer; at++)
        buffer[at] = (char)(at % 251);
    need(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "make sockets");
    pid_t sender = fork();
    ucp_ep_h peer = meet(sockets[sender == 0]);
    if (sender == 0)
        send_and_leave(peer);
    for (int at = 0; at < COUNT; at++) {
        void *unread = ucp_tag_send_nbx(peer, "unread", 6, UNREAD, &plain);
        if (UCS_PTR_IS_PTR(unread))
            ucp_request_free(unread);
        usleep(1000);
        need(succeeds(ucp_tag_recv_nbx(worker, received, LENGTH, at, ~(ucp_tag_t)0, &plain)), "receive");
        need(memcmp(received, buffer + at, LENGTH) == 0, "find the right bytes");
    }
    need(waitpid(sender, &status, 0) == sender && status == 0, "see the sender succeed");
    return 0;
}
