/* Parameters that few clients give. Each is honoured or refused. */
#include <netinet/in.h>

#include "rig.h"

LANEWAY_CASE(a_forced_operation_ends_within_its_call_or_does_not_start) {
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    ucp_tag_recv_info_t info;
    CHECK(UCS_PTR_STATUS(ucp_tag_recv_nbx(receiver, sink, 8, 0, 0, &forced)) == UCS_ERR_NO_RESOURCE);
    CHECK(UCS_PTR_STATUS(ucp_tag_send_nbx(out, source, LARGE, 1, &forced)) == UCS_ERR_NO_RESOURCE);
    CHECK(ucp_tag_send_nbx(out, source, 8, 2, &forced) == NULL);
    UNTIL(ucp_tag_probe_nb(receiver, 0, 0, 0, &info));
    CHECK(info.sender_tag == 2 && ucp_tag_recv_nbx(receiver, sink, 8, 0, 0, &forced) == NULL);
    CHECK(memcmp(sink, source, 8) == 0);
}

static void note_client(ucp_conn_request_h request, void *client) {
    ucp_conn_request_attr_t about = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    ucp_ep_params_t accept = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request};
    OK(ucp_conn_request_query(request, &about));
    OK(ucp_ep_create(receiver, &accept, &(ucp_ep_h){NULL}));
    memcpy(client, &about.client_address, sizeof(struct sockaddr_in));
}

LANEWAY_CASE(a_dialler_chooses_its_local_address) {
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(7001), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_port = htons(7002), .sin_addr = {htonl(0x7f000005)}};
    struct sockaddr_in seen = {0};
    ucp_listener_params_t listen = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&server, sizeof server},
        .conn_handler = {note_client, &seen},
    };
    ucp_ep_params_t dial = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR,
        .sockaddr = listen.sockaddr,
        .local_sockaddr = {(struct sockaddr *)&local, sizeof local},
    };
    ucp_ep_attr_t about = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR};
    ucp_ep_h client;
    OK(ucp_listener_create(receiver, &listen, &(ucp_listener_h){NULL}));
    OK(ucp_ep_create(sender, &dial, &client));
    UNTIL(seen.sin_port);
    OK(ucp_ep_query(client, &about));
    CHECK(memcmp(&seen, &local, sizeof local) == 0 && memcmp(&about.local_sockaddr, &local, sizeof local) == 0);

    /* No interface has this address. */
    local.sin_addr.s_addr = htonl(0xc0000201);
    CHECK(ucp_ep_create(sender, &dial, &client) != UCS_OK);
}

static void note_failure(void *told, ucp_ep_h endpoint, ucs_status_t status) {
    (void)endpoint;
    *(ucs_status_t *)told = status;
}

LANEWAY_CASE(an_error_handler_may_be_set_later_and_the_peer_may_not_be_changed) {
    ucs_status_t told = UCS_OK;
    ucp_ep_params_t handler = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER, .err_handler = {note_failure, &told}};
    ucp_ep_params_t elsewhere = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)source};
    ucp_worker_h mortal = make_worker(UCS_THREAD_MODE_SINGLE);
    ucp_ep_h endpoint = join(sender, mortal);
    CHECK(finish(ucp_ep_modify_nb(endpoint, &elsewhere)) == UCS_ERR_INVALID_PARAM);
    OK(finish(ucp_ep_modify_nb(endpoint, &handler)));
    ucp_worker_destroy(mortal);
    UNTIL(told != UCS_OK);
}

LANEWAY_CASE(what_cannot_be_honoured_is_refused) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS,
                              .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h endpoint;
    OK(ucp_worker_get_address(sender, (ucp_address_t **)&params.address, &(size_t){0}));
    OK(ucp_ep_create(sender, &params, &endpoint));
    CHECK(finish(ucp_stream_send_nbx(endpoint, source, 8, &plain)) == UCS_ERR_UNSUPPORTED);
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
    params.err_mode = (ucp_err_handling_mode_t)99;
    CHECK(ucp_ep_create(sender, &params, &endpoint) == UCS_ERR_UNSUPPORTED);
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    CHECK(ucp_ep_create(sender, &params, &endpoint) == UCS_ERR_INVALID_PARAM);
    ucp_worker_release_address(sender, (ucp_address_t *)params.address);

    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                .length = 8,
                                .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_LOCK | UCP_MEM_MAP_NONBLOCK};
    CHECK(ucp_mem_map(context, &map, &(ucp_mem_h){NULL}) == UCS_ERR_INVALID_PARAM);
}
