/* An atomic's operand and reply may be on a GPU. It loads the driver itself, so it builds without the toolkit. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "failed: %s\n", #call), exit(1)))
#define CUDA(name, types, ...) OK(((int(*) types)dlsym(driver, #name))(__VA_ARGS__))

static void *driver;

static void copy(uint64_t *to, const uint64_t *from) {
    CUDA(cuMemcpyAsync, (void *, const void *, size_t, void *), to, from, 2 * sizeof *to, NULL);
    CUDA(cuCtxSynchronize, ());
}

int main(void) {
    void *gpu, *packed;
    uint64_t *on_device, words[2] = {40, 7}, target = 40;
    OK(!(driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CUDA(cuInit, (unsigned), 0);
    CUDA(cuDevicePrimaryCtxRetain, (void **, int), &gpu, 0);
    CUDA(cuCtxPushCurrent_v2, (void *), gpu);
    CUDA(cuMemAlloc_v2, (uint64_t **, size_t), &on_device, sizeof words);
    copy(on_device, words);

    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64};
    ucp_ep_params_t itself = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = &target,
                                .length = sizeof target};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucp_mem_h memory;
    ucp_rkey_h key;
    OK(ucp_init(&wanted, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    OK(ucp_worker_get_address(worker, (ucp_address_t **)&itself.address, &(size_t){0}));
    OK(ucp_ep_create(worker, &itself, &endpoint));
    OK(ucp_mem_map(context, &map, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &(size_t){0}));
    OK(ucp_ep_rkey_unpack(endpoint, packed, &key));

    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                  .datatype = ucp_dt_make_contig(8),
                                  .reply_buffer = on_device + 1};
    void *swap = ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_CSWAP, on_device, 1, (uintptr_t)&target, key, &params);
    OK(UCS_PTR_IS_ERR(swap));
    while (swap && ucp_request_check_status(swap) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    OK(swap && ucp_request_check_status(swap));
    copy(words, on_device);
    printf("the word is %d, and was %d\n", (int)target, (int)words[1]);
    return 0;
}
