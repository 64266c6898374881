/* Says which atomics need their target to poll. Each argument is a variable for one context: the target's, and then
 * the initiator's. */
#include <time.h>

#include "contract/rig.h"

struct side {
    ucp_context_h context;
    ucp_worker_h worker;
};

static struct side target, initiator;

static struct side open_side(char *setting, uint64_t features) {
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    if (getenv("ONE_HOST")) {
        wanted.field_mask |= UCP_PARAM_FIELD_ESTIMATED_NUM_EPS | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN;
        wanted.estimated_num_eps = wanted.estimated_num_ppn = 2;
    }
    ucp_config_t *config;
    struct side side;
    const char *name = strsep(&setting, "=");
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, name, setting));
    OK(ucp_init(&wanted, config, &side.context));
    ucp_worker_params_t usual = {0};
    OK(ucp_worker_create(side.context, &usual, &side.worker));
    ucp_config_release(config);
    return side;
}

static int ends_within(void *request, int seconds, int target_polls) {
    CHECK(!UCS_PTR_IS_ERR(request));
    for (time_t end = time(NULL) + seconds; request && ucp_request_check_status(request) == UCS_INPROGRESS;) {
        if (time(NULL) >= end)
            return 0;
        ucp_worker_progress(initiator.worker);
        if (target_polls)
            ucp_worker_progress(target.worker);
    }
    CHECK(!request || ucp_request_check_status(request) == UCS_OK);
    return 1;
}

static ucp_ep_h reach_target(struct side from) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_ep_h endpoint;
    OK(ucp_worker_get_address(target.worker, (ucp_address_t **)&params.address, &(size_t){0}));
    OK(ucp_ep_create(from.worker, &params, &endpoint));
    return endpoint;
}

/* Adds 1 to a word that must hold `count`, and says whether the target had to poll. */
static int add(ucp_ep_h endpoint, const void *key, const void *word, size_t width, uint64_t count, int target_polls) {
    uint64_t one = 1, old = 0;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                  .datatype = ucp_dt_make_contig(width),
                                  .reply_buffer = &old};
    ucp_rkey_h opened;
    OK(ucp_ep_rkey_unpack(endpoint, key, &opened));
    void *request = ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, &one, 1, (uintptr_t)word, opened, &params);
    int has_waited = !ends_within(request, 2, target_polls);
    CHECK(ends_within(request, 20, 1) && old == count);
    ucp_rkey_destroy(opened);
    return has_waited;
}

/* Maps one word, which is allocated if it has no address. */
static void try_word(const char *name, void *address, size_t width, ucp_ep_h from_initiator, ucp_ep_h from_owner) {
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                              UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                .address = address,
                                .length = width,
                                .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE};
    static int has_met;
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    void *key;
    OK(ucp_mem_map(target.context, &map, &memory));
    OK(ucp_mem_query(memory, &mapped));
    OK(ucp_rkey_pack(target.context, memory, &key, &(size_t){0}));
    /* Both sides poll for a while after the key is unpacked, as they do in a barrier. */
    ucp_rkey_h opened;
    OK(ucp_ep_rkey_unpack(from_initiator, key, &opened));
    for (time_t end = time(NULL) + 2; !has_met && time(NULL) < end;)
        ucp_worker_progress(initiator.worker), ucp_worker_progress(target.worker);
    has_met = 1;
    ucp_rkey_destroy(opened);
    printf("%s %s\n", name, add(from_initiator, key, mapped.address, width, 0, 0) ? "waits" : "ends");
    add(from_owner, key, mapped.address, width, 1, 1);
    CHECK(*(const uint32_t *)mapped.address == 2);
    ucp_rkey_buffer_release(key);
    OK(ucp_mem_unmap(target.context, memory));
}

int main(int argc, char **argv) {
    static uint64_t words[2];
    uint64_t features = UCP_FEATURE_RMA | (getenv("WITHOUT_AMO") ? 0 : UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64);
    CHECK(argc == 3);
    target = open_side(argv[1], features);
    initiator = open_side(argv[2], features);
    ucp_ep_h from_initiator = reach_target(initiator), from_owner = reach_target(target);
    try_word("whole", &words[0], 8, from_initiator, from_owner);
    try_word("half", &words[1], 4, from_initiator, from_owner);
    try_word("allocated", NULL, 4, from_initiator, from_owner);
    try_word("wide", NULL, 8, from_initiator, from_owner);
    return 0;
}
