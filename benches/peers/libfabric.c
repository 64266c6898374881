/* libfabric's tagged messages on a reliable endpoint, by the provider in FI_PROVIDER. It has one thread. */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>

typedef struct {
    struct fi_context2 context;
    bool is_done;
} Request;
#include "driver.h"

static struct fid_ep *endpoint;
static struct fid_cq *queue;
static fi_addr_t peer;
static size_t inject_size;

static void launch(void) { fork_follower(); }

static void join(int thread) {
    const char *provider = getenv("FI_PROVIDER");
    struct fi_info *hints = fi_allocinfo(), *info;
    NEED(provider && hints && threads == 1);
    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    bool is_tcp = !strcmp(provider, "tcp");
    NEED(fi_version() == FI_VERSION(2, 6));
    NEED(!fi_getinfo(FI_VERSION(1, 17), is_tcp ? "127.0.0.1" : NULL, NULL, is_tcp ? FI_SOURCE : 0, hints, &info));
    inject_size = info->tx_attr->inject_size;

    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    NEED(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    NEED(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL));
    NEED(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &queue, NULL));
    NEED(!fi_endpoint(domain, info, &endpoint, NULL) && !fi_ep_bind(endpoint, &addresses->fid, 0));
    NEED(!fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV) && !fi_enable(endpoint));

    char ours[256], theirs[256];
    size_t length = sizeof ours;
    NEED(!fi_getname(&endpoint->fid, ours, &length));
    swap(thread, ours, length, theirs, sizeof theirs);
    NEED(fi_av_insert(addresses, theirs, 1, &peer, 0, NULL) == 1);
}

static inline void progress(void) {
    struct fi_cq_entry done[WINDOW];
    ssize_t count = fi_cq_read(queue, done, WINDOW);
    NEED(count > 0 || count == -FI_EAGAIN);
    for (ssize_t at = 0; at < count; at++) ((Request *)done[at].op_context)->is_done = true;
}

static inline bool is_busy(ssize_t status) {
    NEED(status == 0 || status == -FI_EAGAIN);
    if (status) progress();
    return status;
}

static inline bool start_send(void *from, size_t length, int tag, Request *request) {
    if (length <= inject_size) {
        while (is_busy(fi_tinject(endpoint, from, length, peer, tag))) {}
        return false;
    }
    request->is_done = false;
    while (is_busy(fi_tsend(endpoint, from, length, NULL, peer, tag, request))) {}
    return true;
}

static inline void start_receive(void *into, size_t length, int tag, Request *request) {
    request->is_done = false;
    while (is_busy(fi_trecv(endpoint, into, length, NULL, FI_ADDR_UNSPEC, tag, 0, request))) {}
}

static inline void finish(Request *request) {
    while (!request->is_done) progress();
}

/* An injected send may still need progress, so this goes on until the other side has finished too. */
static void leave(void) {
    char done = 0;
    NEED(write(lines[0][side], &done, 1) == 1);
    while (recv(lines[0][side], &done, 1, MSG_DONTWAIT) < 0) fi_cq_read(queue, NULL, 0);
    NEED(!fi_close(&endpoint->fid));
}
