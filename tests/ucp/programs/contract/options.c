/* Settings, queries, and the rarer options of workers and listeners. */
#include <netinet/in.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "rig.h"

LANEWAY_CASE(a_change_of_settings_takes_effect_and_an_unknown_name_is_no_error) {
    ucp_config_t *config;
    ucp_context_h other;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    OK(ucp_config_read("MPI", NULL, &config));
    OK(ucp_config_modify(config, "MEMTYPE_COPY_ENABLE", "n"));
    CHECK(ucp_config_modify(config, "RNDV_THRESH", "banana") == UCS_ERR_INVALID_PARAM);
    OK(ucp_config_modify(config, "TLS", "self"));
    OK(ucp_init(&params, config, &other));

    FILE *text = fmemopen(sink, LARGE, "w");
    CHECK(text);
    ucp_config_print(config, text, "title", UCS_CONFIG_PRINT_CONFIG);
    ucp_context_print_info(other, text);
    fclose(text);
    CHECK(strstr(sink, "UCX_TLS=self\n") && strstr(sink, "-- self/"));
    CHECK(!strstr(sink, "-- mm/") && !strstr(sink, "-- tcp/"));
    ucp_config_release(config);
    ucp_cleanup(other);
}

LANEWAY_CASE(memory_is_described_if_its_size_can_be_read) {
    FILE *text = fmemopen(sink, LARGE, "w");
    CHECK(text);
    ucp_mem_print_info("1.5K,host", context, text);
    ucp_mem_print_info("banana", context, text);
    fclose(text);
    CHECK(strstr(sink, " 1536 bytes of host memory: ") && strstr(sink, "\"banana\" does not begin with a size"));
}

static double estimate(size_t size) {
    ucp_ep_evaluate_perf_param_t params = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
    ucp_ep_evaluate_perf_attr_t about = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    OK(ucp_ep_evaluate_perf(out, &params, &about));
    return about.estimated_time;
}

CASE(an_endpoint_names_its_transport_and_estimates_its_times) {
    ucp_transport_entry_t entries[8];
    ucp_ep_attr_t about = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {entries, 8, sizeof *entries}};
    OK(ucp_ep_query(out, &about));
    CHECK(about.transports.num_entries > 0 && *entries[0].transport_name);
    CHECK(strcmp(entries[0].device_name, "memory") == 0 || strcmp(entries[0].device_name, "lo") == 0);
    CHECK(0 < estimate(8) && estimate(8) < estimate(LARGE) && estimate(LARGE) < 1);
}

static ucs_status_t check_alignment(void *count, const void *header, size_t header_length, void *data, size_t length,
                                    const ucp_am_recv_param_t *about) {
    (void)header, (void)header_length, (void)about;
    CHECK((uintptr_t)data % 256 == 0 && memcmp(data, source, length) == 0);
    ++*(int *)count;
    return UCS_OK;
}

LANEWAY_CASE(a_worker_joins_the_clients_event_set_and_aligns_active_messages) {
    int set = epoll_create1(0), count = 0;
    ucp_worker_params_t params = {
        .field_mask =
            UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA | UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT,
        .event_fd = set,
        .user_data = &count,
        .am_alignment = 256,
    };
    ucp_worker_h worker;
    struct epoll_event event;
    OK(ucp_worker_create(context, &params, &worker));
    handle(worker, 0, check_alignment, &count);
    UNTIL(!ucp_worker_progress(worker) && ucp_worker_arm(worker) == UCS_OK);

    ucp_ep_h endpoint = join(sender, worker);
    ucp_request_free(ucp_am_send_nbx(endpoint, 0, "odd", 3, source, 40, &plain));
    UNTIL(epoll_wait(set, &event, 1, 1) == 1);
    CHECK(event.data.ptr == &count);
    UNTIL((ucp_worker_progress(worker), count == 1));
    OK(finish(ucp_ep_close_nb(endpoint, UCP_EP_CLOSE_MODE_FORCE)));
    ucp_worker_destroy(worker);
    close(set);
}

static void take_endpoint(ucp_ep_h endpoint, void *place) { *(ucp_ep_h *)place = endpoint; }

LANEWAY_CASE(a_listener_may_accept_by_itself_and_a_port_in_use_is_busy) {
    ucp_ep_h client, server = NULL;
    ucp_listener_h listener, second;
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(7000), .sin6_addr = in6addr_loopback};
    ucp_listener_params_t listen = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .accept_handler = {take_endpoint, &server},
    };
    ucp_ep_params_t dial = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR, .sockaddr = listen.sockaddr};
    OK(ucp_listener_create(receiver, &listen, &listener));
    CHECK(ucp_listener_create(sender, &listen, &second) == UCS_ERR_BUSY);
    OK(ucp_ep_create(sender, &dial, &client));
    UNTIL(server);

    ucp_ep_attr_t about = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR};
    OK(ucp_ep_query(server, &about));
    CHECK(memcmp(&about.local_sockaddr, &address, sizeof address) == 0);
    CHECK(ucp_ep_query(out, &about) == UCS_ERR_NOT_CONNECTED);
    OK(finish(ucp_stream_send_nbx(server, source, 8, &plain)));
    OK(finish(ucp_stream_recv_nbx(client, sink, 8, &(size_t){0}, &plain)));
    CHECK(memcmp(sink, source, 8) == 0);
    /* The worker ends the listener and the endpoints that are left. */
}
