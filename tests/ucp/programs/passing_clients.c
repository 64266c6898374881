/* A server whose clients come and go. It is a case for the contract's rig, but too long for valgrind. */
#include <malloc.h>
#include <unistd.h>

#include "contract/rig.h"

static ucs_status_t note_client(void *client, const void *header, size_t header_length, void *data, size_t length,
                                const ucp_am_recv_param_t *about) {
    (void)header, (void)header_length, (void)data, (void)length;
    *(ucp_ep_h *)client = about->reply_ep;
    return UCS_OK;
}

static ucp_ep_h client;

/* Returns the reply endpoint that the server has been given. */
static ucp_ep_h ask(ucp_ep_h server) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    client = NULL;
    OK(finish(ucp_am_send_nbx(server, 1, NULL, 0, NULL, 0, &params)));
    UNTIL(client);
    return client;
}

static void come_and_go(int count) {
    while (count-- > 0) {
        alarm(20);
        ucp_ep_h server = join(sender, receiver);
        ask(server);
        OK(finish(ucp_ep_close_nbx(server, &plain)));
    }
}

static long in_use(void) { return (long)(mallinfo2().uordblks + mallinfo2().hblkhd); }

LANEWAY_CASE(only_the_reply_endpoints_of_clients_that_have_long_gone_are_freed) {
    enum { MANY = 10000 };
    handle(receiver, 1, note_client, &client);
    ucp_ep_h of_one_that_stays = ask(join(sender, receiver));
    come_and_go(1);
    ucp_ep_h of_one_that_has_gone = client;
    come_and_go(1000);
    CHECK(finish(ucp_tag_send_nbx(of_one_that_has_gone, source, 8, 1, &plain)) != UCS_OK);

    come_and_go(MANY);
    long before = in_use();
    come_and_go(MANY);
    /* A table may still double once. */
    CHECK(in_use() - before < 64 * MANY);

    OK(finish(ucp_tag_send_nbx(of_one_that_stays, source, 8, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(sender, sink, 8, 1, EVERY_BIT, &plain)));
}
