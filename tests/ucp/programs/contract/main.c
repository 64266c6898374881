/* Runs each case in a process of its own. With the argument "laneway", also those that only Laneway passes.
 * A second argument names a case to leave out. */
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

ucp_context_h context;
ucp_worker_h sender, receiver;
ucp_ep_h out, back;
int inits, cleanups;
const ucp_request_param_t plain;
char source[LARGE], sink[LARGE];

static struct {
    const char *name;
    void (*run)(void);
    int is_shared;
} cases[128];
static size_t count;

void add_case(const char *name, void (*run)(void), int is_shared) {
    CHECK(count < sizeof cases / sizeof *cases);
    cases[count].name = name;
    cases[count].run = run;
    cases[count++].is_shared = is_shared;
}

static void init_area(void *area) {
    *(struct area *)area = (struct area){.mark = FRESH};
    inits++;
}

static void clean_area(void *area) {
    (void)area;
    cleanups++;
}

ucp_worker_h make_worker(ucs_thread_mode_t mode) {
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID,
        .thread_mode = mode,
        .client_id = 42,
    };
    ucp_worker_h worker;
    OK(ucp_worker_create(context, &params, &worker));
    return worker;
}

ucp_ep_h join(ucp_worker_h from, ucp_worker_h to) {
    ucp_address_t *address;
    size_t length;
    ucp_ep_h endpoint;
    OK(ucp_worker_get_address(to, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(from, &params, &endpoint));
    ucp_worker_release_address(to, address);
    return endpoint;
}

void handle(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t callback, void *argument) {
    ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .cb = callback,
        .arg = argument,
    };
    OK(ucp_worker_set_am_recv_handler(worker, &params));
}

void step(void) {
    ucp_worker_progress(sender);
    ucp_worker_progress(receiver);
}

ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

void set_up(void) {
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                      UCP_PARAM_FIELD_REQUEST_CLEANUP | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP |
                    UCP_FEATURE_STREAM | UCP_FEATURE_AM,
        .request_size = sizeof(struct area),
        .request_init = init_area,
        .request_cleanup = clean_area,
        .mt_workers_shared = 1,
    };
    OK(ucp_init(&params, NULL, &context));
    sender = make_worker(UCS_THREAD_MODE_SINGLE);
    receiver = make_worker(UCS_THREAD_MODE_SERIALIZED);
    out = join(sender, receiver);
    back = join(receiver, sender);
    void *greeting = ucp_tag_recv_nbx(receiver, NULL, 0, 0, EVERY_BIT, &plain);
    OK(finish(ucp_tag_send_sync_nbx(out, NULL, 0, 0, &plain)));
    OK(finish(greeting));
    for (size_t at = 0; at < LARGE; at++)
        source[at] = (char)(at % 127 + 1);
}

void take_down(void) {
    OK(finish(ucp_ep_close_nbx(out, &plain)));
    OK(finish(ucp_disconnect_nb(back)));
    ucp_worker_destroy(sender);
    ucp_worker_destroy(receiver);
    ucp_cleanup(context);
    CHECK(inits > 0 && cleanups == inits);
}

int main(int argc, char **argv) {
    int is_laneway = argc > 1 && strcmp(argv[1], "laneway") == 0, failures = 0;
    for (size_t at = 0; at < count; at++) {
        if ((!is_laneway && !cases[at].is_shared) || (argc > 2 && strcmp(cases[at].name, argv[2]) == 0))
            continue;
        pid_t child = fork();
        if (child == 0) {
            alarm(20);
            set_up();
            cases[at].run();
            take_down();
            exit(0);
        }
        int status = -1;
        CHECK(waitpid(child, &status, 0) == child);
        fprintf(stderr, "%s: %s\n", status == 0 ? "passed" : "FAILED", cases[at].name);
        failures += status != 0;
    }
    return failures > 0;
}
