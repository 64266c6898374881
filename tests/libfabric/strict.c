/*
 * Stands in for libfabric.so.1, and makes the real library's tcp provider as demanding as efa, cxi or opx. A broken
 * rule aborts the process.
 *
 * STRICT_REAL is the real library's file, and STRICT_AS is the provider to be. STRICT_DEVICES counts its devices.
 *
 * efa: local descriptors, addresses, keys of the provider's choice, GPU memory, no descriptor to sleep on while its
 *      shared memory is permitted, no fork unless it was warned, and no removal of a peer that may yet send.
 * cxi: registrations bound to the endpoint and enabled, offsets, and keys of 32 bits.
 * opx: no put or get, since its owner crashes on a stale key and its initiator cannot take one back.
 * All: contexts that the provider scribbles on, calls that answer "again", accesses that start late and in reverse,
 *      writes that must ask for delivery, completions out of order, registrations that take 3 s for each GiB, and one
 *      call at a time unless the domain is thread-safe. efa and opx catch signals.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RULE(holds) ((holds) ? (void)0 : (fprintf(stderr, "strict.c:%d: broken: %s\n", __LINE__, #holds), abort()))
#define REAL(name) (*(__typeof__(&name))dlsym(dlopen(getenv("STRICT_REAL"), RTLD_NOW), #name))

enum { MOST_LATE = 64, PAGE = 4096, GIB = 1 << 30 };

/* The kinds of memory whose runtimes the library has started, as FI_HMEM named them at its first call. */
char strict_runtimes[64];

typedef struct Region {
    struct fid_mr outer, *real;
    struct Domain *domain;
    /* Where the caller has the memory, and where the CPU does. They differ for a GPU's. */
    char *start, *mapped;
    size_t length;
    uint64_t access;
    bool is_bound, is_enabled;
    struct Region *next;
} Region;

typedef struct {
    struct fi_msg_rma message;
    bool is_write;
} Late;

/* A domain with its one endpoint and one queue: the provider's own tables, and the copies that replace them. */
typedef struct Domain {
    struct fi_ops_domain domain_ops, *real_domain;
    struct fi_ops_mr mr_ops, *real_mr;
    struct fi_ops_av av_ops, *real_av;
    struct fi_ops_cq cq_ops, *real_cq;
    struct fi_ops_ep ep_ops;
    struct fi_ops_msg msg_ops, *real_msg;
    struct fi_ops_rma rma_ops, *real_rma;
    struct fi_ops ep_fid_ops, *real_ep_fid;
    struct fid_ep *ep;
    Region *regions;
    Late late[MOST_LATE];
    int late_count;
    unsigned dice;
    bool has_shm, is_thread_safe;
    pthread_mutex_t lock;
} Domain;

#define DOMAIN_OF(table, member) ((Domain *)((char *)(table) - offsetof(Domain, member)))

static bool is(const char *provider) { return !strcmp(getenv("STRICT_AS"), provider); }
static bool is_efa(void) { return is("efa"); }
static size_t inject_size(void) { return is_efa() ? 4096 : 64; }

static void leave(Domain **domain) { pthread_mutex_unlock(&(*domain)->lock); }

#define ENTER(from)                                              \
    __attribute__((cleanup(leave))) Domain *domain = (from);     \
    RULE(!(domain->is_thread_safe ? pthread_mutex_lock : pthread_mutex_trylock)(&domain->lock))

static bool one_in(Domain *domain, int times) { return rand_r(&domain->dice) % times == 0; }

static void scribble(void *context) {
    RULE(context);
    memset(context, 0xa5, sizeof(struct fi_context2));
}

/* Where the CPU has a local buffer, whose descriptor must cover it with this right. */
static void *local(Domain *domain, const void *buffer, size_t length, void *descriptor, uint64_t right) {
    if (!descriptor && !is_efa()) return (void *)buffer;
    const Region *region = domain->regions;
    while (region && region != descriptor) region = region->next;
    RULE(region && region->is_enabled && region->access & right);
    RULE((char *)buffer >= region->start && (char *)buffer + length <= region->start + region->length);
    return region->mapped + ((char *)buffer - region->start);
}

static int close_region(struct fid *fid) {
    Region *region = (Region *)fid;
    ENTER(region->domain);
    for (int at = 0; at < domain->late_count; at++) RULE(*domain->late[at].message.desc != region);
    Region **place = &domain->regions;
    while (*place != region) place = &(*place)->next;
    *place = region->next;
    int status = fi_close(&region->real->fid);
    size_t lead = (size_t)region->mapped % PAGE;
    if (region->mapped != region->start) munmap(region->mapped - lead, region->length + lead);
    free(region);
    return status;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    Region *region = (Region *)fid;
    RULE(!is_efa() && !flags && !region->is_bound && endpoint == &region->domain->ep->fid);
    region->is_bound = true;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument) {
    Region *region = (Region *)fid;
    RULE(command == FI_ENABLE && !argument && region->is_bound);
    region->is_enabled = true;
    region->outer.key = region->real->key;
    return 0;
}

/*
 * The provider underneath takes offsets. So efa's addresses are imitated with a key whose high bits are the low ones
 * of the region's address, from which an initiator can tell the offset.
 */
static int register_region(struct fid *fid, const struct fi_mr_attr *wanted, uint64_t flags, struct fid_mr **made) {
    static struct fi_ops ops = {.size = sizeof ops, .close = close_region, .bind = bind_region, .control = enable_region};
    if (!(flags & FI_MR_DMABUF)) sleep(wanted->mr_iov->iov_len / GIB * 3);
    ENTER(DOMAIN_OF(((struct fid_domain *)fid)->mr, mr_ops));
    RULE(wanted->iov_count == 1 && !wanted->offset && (is_efa() || wanted->requested_key <= UINT32_MAX));
    if (!is_efa() && one_in(domain, 4)) return -FI_ENOKEY;
    Region region = {.domain = domain, .access = wanted->access, .is_enabled = is_efa(), .next = domain->regions};
    if (flags & FI_MR_DMABUF) {
        const struct fi_mr_dmabuf *file = wanted->dmabuf;
        RULE(is_efa() && (wanted->iface == FI_HMEM_CUDA || wanted->iface == FI_HMEM_ROCR));
        RULE(strstr(strict_runtimes, wanted->iface == FI_HMEM_CUDA ? "cuda" : "rocr"));
        size_t lead = file->offset % PAGE;
        char *pages = mmap(NULL, file->len + lead, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, file->offset - lead);
        RULE(pages != MAP_FAILED);
        region.start = (char *)file->base_addr + file->offset, region.mapped = pages + lead, region.length = file->len;
    } else {
        RULE(wanted->iface == FI_HMEM_SYSTEM);
        region.start = region.mapped = wanted->mr_iov->iov_base, region.length = wanted->mr_iov->iov_len;
    }
    struct iovec memory = {region.mapped, region.length};
    uint64_t key = is_efa() ? (uint64_t)region.start << 32 | rand_r(&domain->dice) : wanted->requested_key;
    struct fi_mr_attr real = {.mr_iov = &memory, .iov_count = 1, .access = wanted->access, .requested_key = key};
    int status = domain->real_mr->regattr(fid, &real, 0, &region.real);
    if (status) return status;
    RULE((domain->regions = malloc(sizeof region)));
    region.outer = (struct fid_mr){{.ops = &ops}, .mem_desc = domain->regions, .key = is_efa() ? key : FI_KEY_NOTAVAIL};
    *domain->regions = region;
    *made = &domain->regions->outer;
    return 0;
}

static ssize_t post_receive(struct fid_ep *ep, void *into, size_t length, void *desc, fi_addr_t from, void *context) {
    ENTER(DOMAIN_OF(ep->msg, msg_ops));
    if (one_in(domain, 16)) return -FI_EAGAIN;
    scribble(context);
    return domain->real_msg->recv(ep, local(domain, into, length, desc, FI_RECV), length, NULL, from, context);
}

static ssize_t post_send(struct fid_ep *ep, const void *from, size_t length, void *desc, fi_addr_t to, void *context) {
    ENTER(DOMAIN_OF(ep->msg, msg_ops));
    if (one_in(domain, 8)) return -FI_EAGAIN;
    scribble(context);
    return domain->real_msg->send(ep, local(domain, from, length, desc, FI_SEND), length, NULL, to, context);
}

static ssize_t inject(struct fid_ep *ep, const void *from, size_t length, fi_addr_t to) {
    ENTER(DOMAIN_OF(ep->msg, msg_ops));
    RULE(length <= inject_size());
    return one_in(domain, 8) ? -FI_EAGAIN : domain->real_msg->inject(ep, from, length, to);
}

/* The lists are read only as the access starts, which FI_ASYNC_IOV allows. */
static ssize_t delay(struct fid_ep *ep, const struct fi_msg_rma *message, bool is_write) {
    ENTER(DOMAIN_OF(ep->rma, rma_ops));
    RULE(!is("opx") && message->iov_count == 1 && message->rma_iov_count == 1);
    if (domain->late_count == MOST_LATE || one_in(domain, 8)) return -FI_EAGAIN;
    scribble(message->context);
    domain->late[domain->late_count++] = (Late){*message, is_write};
    return 0;
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    RULE(flags & FI_DELIVERY_COMPLETE);
    return delay(ep, message, true);
}

static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    RULE(flags & FI_COMPLETION);
    return delay(ep, message, false);
}

static ssize_t start(Domain *domain, Late late) {
    struct iovec here = *late.message.msg_iov;
    struct fi_rma_iov there = *late.message.rma_iov;
    here.iov_base = local(domain, here.iov_base, here.iov_len, *late.message.desc, late.is_write ? FI_WRITE : FI_READ);
    RULE(is_efa() == (there.addr > UINT32_MAX));
    if (is_efa()) there.addr = (uint32_t)(there.addr - (there.key >> 32));
    late.message.msg_iov = &here, late.message.rma_iov = &there, late.message.desc = NULL;
    uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    return (late.is_write ? domain->real_rma->writemsg : domain->real_rma->readmsg)(domain->ep, &late.message, flags);
}

static ssize_t read_queue(struct fid_cq *queue, void *into, size_t room) {
    ENTER(DOMAIN_OF(queue->ops, cq_ops));
    while (domain->late_count && !one_in(domain, 3) && !start(domain, domain->late[domain->late_count - 1])) {
        domain->late_count--;
    }
    struct fi_cq_msg_entry *entries = into;
    ssize_t count = domain->real_cq->read(queue, entries, room);
    for (ssize_t at = 1; at < count; at++) {
        struct fi_cq_msg_entry *other = &entries[rand_r(&domain->dice) % (at + 1)], kept = entries[at];
        entries[at] = *other, *other = kept;
    }
    return count;
}

static int set_option(struct fid *fid, int level, int option, const void *value, size_t length) {
    if (!is_efa() || level != FI_OPT_ENDPOINT || option != FI_OPT_SHARED_MEMORY_PERMITTED) return -FI_ENOPROTOOPT;
    RULE(length == sizeof(bool));
    DOMAIN_OF(((struct fid_ep *)fid)->ops, ep_ops)->has_shm = *(const bool *)value;
    return 0;
}

static int close_endpoint(struct fid *fid) {
    ENTER(DOMAIN_OF(fid->ops, ep_fid_ops));
    /* cxi wants its registrations closed first, and efa those with posted receives afterwards. */
    RULE(is_efa() == (domain->regions != NULL));
    domain->late_count = 0;
    return domain->real_ep_fid->close(fid);
}

#define REPLACE(table, real, copy) (domain->real = (table), domain->copy = *(table), (table) = &domain->copy)

/* efa loses count of a removed peer's messages, and aborts on the next. An endpoint is open while its port is taken. */
static int remove_peer(struct fid_av *fid, fi_addr_t *peers, size_t count, uint64_t flags) {
    ENTER(DOMAIN_OF(fid->ops, av_ops));
    struct sockaddr_in name;
    size_t length = sizeof name;
    RULE(count == 1 && !fi_av_lookup(fid, *peers, &name, &length));
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    RULE(!setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    RULE(!is_efa() || !bind(probe, (struct sockaddr *)&name, sizeof name));
    close(probe);
    return domain->real_av->remove(fid, peers, count, flags);
}

static int open_addresses(struct fid_domain *fid, struct fi_av_attr *wanted, struct fid_av **made, void *context) {
    ENTER(DOMAIN_OF(fid->ops, domain_ops));
    int status = domain->real_domain->av_open(fid, wanted, made, context);
    if (status) return status;
    REPLACE((*made)->ops, real_av, av_ops);
    domain->av_ops.remove = remove_peer;
    return 0;
}

static int open_queue(struct fid_domain *fid, struct fi_cq_attr *wanted, struct fid_cq **made, void *context) {
    ENTER(DOMAIN_OF(fid->ops, domain_ops));
    RULE(wanted->format == FI_CQ_FORMAT_MSG);
    if (domain->has_shm && wanted->wait_obj == FI_WAIT_FD) return -FI_ENOSYS;
    int status = domain->real_domain->cq_open(fid, wanted, made, context);
    if (status) return status;
    REPLACE((*made)->ops, real_cq, cq_ops);
    domain->cq_ops.read = read_queue;
    return 0;
}

/* The real provider's description, which the caller's copy has lost. */
static struct fi_info *real_info(void) {
    static struct fi_info *_Atomic found;
    if (found) return found;
    struct fi_info *hints = fi_allocinfo(), *all = NULL;
    hints->caps = FI_MSG | FI_RMA, hints->ep_attr->type = FI_EP_RDM, hints->fabric_attr->prov_name = strdup("tcp");
    hints->domain_attr->threading = FI_THREAD_DOMAIN, hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    RULE(!REAL(fi_getinfo)(FI_VERSION(1, 20), "127.0.0.1", NULL, FI_SOURCE, hints, &all));
    REAL(fi_freeinfo)(hints);
    return found = all;
}

static int open_endpoint(struct fid_domain *fid, struct fi_info *info, struct fid_ep **made, void *context) {
    ENTER(DOMAIN_OF(fid->ops, domain_ops));
    RULE(info->ep_attr->type == FI_EP_RDM && !domain->ep);
    if (!is("cxi")) signal(is_efa() ? SIGTERM : SIGUSR2, _exit);
    int status = domain->real_domain->endpoint(fid, real_info(), made, context);
    if (status) return status;
    struct fid_ep *ep = domain->ep = *made;
    REPLACE(ep->msg, real_msg, msg_ops), REPLACE(ep->rma, real_rma, rma_ops), REPLACE(ep->fid.ops, real_ep_fid, ep_fid_ops);
    domain->ep_ops = *ep->ops, ep->ops = &domain->ep_ops;
    domain->ep_ops.setopt = set_option, domain->ep_fid_ops.close = close_endpoint;
    domain->msg_ops = (struct fi_ops_msg){.recv = post_receive, .send = post_send, .inject = inject};
    domain->rma_ops = (struct fi_ops_rma){.readmsg = post_read, .writemsg = post_write};
    return 0;
}

static struct fi_ops_fabric fabric_ops, *real_fabric;
static bool is_fork_safe;

static void before_fork(void) { RULE(is_fork_safe); }

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **made, void *context) {
    RULE(!strcmp(info->fabric_attr->prov_name, getenv("STRICT_AS")));
    int status = real_fabric->domain(fabric, real_info(), made, context);
    if (status) return status;
    Domain *domain = calloc(1, sizeof *domain);
    RULE(domain);
    domain->has_shm = is_efa(), domain->is_thread_safe = info->domain_attr->threading == FI_THREAD_SAFE;
    pthread_mutex_init(&domain->lock, NULL);
    if (is_efa()) pthread_atfork(before_fork, NULL, NULL);
    REPLACE((*made)->ops, real_domain, domain_ops), REPLACE((*made)->mr, real_mr, mr_ops);
    domain->domain_ops.endpoint = open_endpoint, domain->domain_ops.cq_open = open_queue;
    domain->domain_ops.av_open = open_addresses;
    domain->mr_ops = (struct fi_ops_mr){.regattr = register_region};
    return 0;
}

int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **made, void *context) {
    RULE(!strcmp(wanted->prov_name, getenv("STRICT_AS")));
    if (is("opx")) signal(SIGINT, _exit);
    int status = REAL(fi_fabric)(real_info()->fabric_attr, made, context);
    if (status) return status;
    if (!real_fabric) real_fabric = (*made)->ops, fabric_ops = *real_fabric, fabric_ops.domain = open_domain;
    (*made)->ops = &fabric_ops;
    return 0;
}

static void read_variables(void) {
    const char *runtimes = getenv("FI_HMEM");
    snprintf(strict_runtimes, sizeof strict_runtimes, "%s", runtimes ? runtimes : "system;cuda;rocr");
    is_fork_safe = getenv("FI_EFA_FORK_SAFE");
    RULE(!is_fork_safe || !getenv("FI_EFA_USE_HUGE_PAGE"));
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **found) {
    static pthread_once_t first = PTHREAD_ONCE_INIT;
    pthread_once(&first, read_variables);
    *found = NULL;
    if (flags == FI_PROV_ATTR_ONLY) return -FI_ENODATA;
    const char *provider = getenv("STRICT_AS"), *asked = hints->fabric_attr->prov_name;
    uint64_t mode = FI_CONTEXT2 | FI_ASYNC_IOV, caps = FI_MSG | FI_RMA | (is_efa() ? FI_HMEM : 0);
    int mr_mode = FI_MR_ALLOCATED | (is_efa() ? FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY : FI_MR_ENDPOINT);
    if (is("opx")) mr_mode = 0;
    mr_mode |= hints->caps & FI_HMEM ? FI_MR_HMEM : 0;
    RULE(version >= FI_VERSION(1, 20) && !node && !service && !flags);
    bool fits = !(mode & ~hints->mode) && !(mr_mode & ~hints->domain_attr->mr_mode) && !(hints->caps & ~caps) &&
                !((hints->tx_attr->msg_order | hints->rx_attr->msg_order) & ~FI_ORDER_SAS) &&
                hints->domain_attr->data_progress != FI_PROGRESS_AUTO;
    if (!fits || (asked && strcmp(asked, provider))) return -FI_ENODATA;
    for (int device = getenv("STRICT_DEVICES") ? atoi(getenv("STRICT_DEVICES")) : 1; device--;) {
        struct fi_info *info = fi_dupinfo(real_info());
        free(info->fabric_attr->prov_name), free(info->domain_attr->name);
        info->fabric_attr->prov_name = strdup(provider);
        RULE(asprintf(&info->domain_attr->name, "strict%d%s", device, is_efa() ? "-rdm" : "") > 0);
        info->mode = mode, info->domain_attr->mr_mode = mr_mode, info->domain_attr->mr_key_size = 4;
        info->domain_attr->threading = hints->domain_attr->threading, info->tx_attr->inject_size = inject_size();
        info->next = *found, *found = info;
    }
    return 0;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
const char *fi_strerror(int number) { return REAL(fi_strerror)(number); }
