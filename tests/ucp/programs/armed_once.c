/* UCXX under Dask arms once, before any peer connects, and from then on relies on the descriptor.
 * A client that arms each time must still be able to sleep. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define CHECK(claim) ((claim) ? (void)0 : (printf("line %d: %s is false\n", __LINE__, #claim), exit(1)))

static const ucp_request_param_t plain;
static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static struct pollfd descriptor = {.events = POLLIN};

static void finish(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
        ucp_worker_progress(sender);
        ucp_worker_progress(receiver);
    }
    CHECK(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static void arm(void) {
    while (ucp_worker_progress(receiver) || ucp_worker_arm(receiver) != UCS_OK)
        ucp_worker_progress(sender);
}

/* The receiver makes progress only once its descriptor is readable. */
static void pass(ucp_tag_t tag) {
    ucp_tag_t received = 0;
    ucp_tag_recv_info_t about;
    ucp_tag_message_h message = NULL;
    void *send = ucp_tag_send_nbx(endpoint, &tag, sizeof tag, tag, &plain);
    for (int silent = 0; !message;) {
        ucp_worker_progress(sender);
        if (poll(&descriptor, 1, 10) == 1)
            ucp_worker_progress(receiver);
        else
            CHECK(++silent < 1000);
        message = ucp_tag_probe_nb(receiver, tag, ~0ULL, 1, &about);
    }
    finish(ucp_tag_msg_recv_nbx(receiver, &received, sizeof received, message, &plain));
    finish(send);
    CHECK(received == tag);
}

int main(void) {
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucp_worker_params_t none = {0};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_init(&wanted, NULL, &context) == UCS_OK);
    CHECK(ucp_worker_create(context, &none, &sender) == UCS_OK);
    CHECK(ucp_worker_create(context, &none, &receiver) == UCS_OK);
    CHECK(ucp_worker_get_efd(receiver, &descriptor.fd) == UCS_OK);
    CHECK(ucp_worker_get_address(receiver, &address, &length) == UCS_OK);
    arm();
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    CHECK(ucp_ep_create(sender, &to, &endpoint) == UCS_OK);
    for (ucp_tag_t tag = 1; tag <= 4; tag++)
        pass(tag);

    /* A last look for work does not keep it awake, though a timer may now and then. */
    int sleeps = 0;
    for (int round = 0; round < 20; round++) {
        arm();
        ucp_worker_progress(receiver);
        sleeps += poll(&descriptor, 1, 0) == 0;
    }
    CHECK(sleeps >= 10);
    pass(5);

    ucp_worker_release_address(receiver, address);
    finish(ucp_ep_close_nbx(endpoint, &plain));
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
    puts("it is right");
    return 0;
}
