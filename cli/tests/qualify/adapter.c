/*
 * The example plugin as NAME, dressed as an adapter with two ports that is off by default and carries only frames. It has
 * the one fault that FAULT names.
 */
#include "../../../examples/plugins/unix/unix.c"

#include <stdio.h>

enum fault { NONE, CRASH, HANG, HANG_OUTSIDE_CONFORM, WRONG_BYTE, DEAF, CRASH_IN_DISCOVERY };

/* No fault touches a frame with less data than this, so that workers with one port connect. */
#define LONG 4096

static volatile enum fault fault = FAULT;

static lwp_array with_keepalive(void) {
    static lwp_setting all[2];
    all[0] = *(const lwp_setting *)settings().first;
    all[1] = (lwp_setting){
        .name = LWP_TEXT("keepalive"),
        .kind = LWP_SETTING_KIND_DURATION,
        .default_ = LWP_TEXT("10s"),
        .help = LWP_TEXT("The time within which it claims to notice a dead peer."),
    };
    return (lwp_array)LWP_ARRAY_OF(all);
}

static lwp_status two_ports(const lwp_host *host, lwp_array values, lwp_device *devices, size_t stride, size_t *count) {
    static const lwp_bytes names[] = {LWP_TEXT("fake0:1"), LWP_TEXT("fake1:1")};
    if (fault == CRASH_IN_DISCOVERY) abort();
    for (size_t at = 0; at < 2; at++) {
        lwp_device *device = LWP_AT(lwp_device, devices, stride, at);
        lwp_status status = discover(host, values, device, stride, count);
        if (status != LWP_DONE) return status;
        device->name = names[at];
        device->flags = LWP_DEVICE_FLAGS_NETWORK | LWP_DEVICE_FLAGS_OPT_IN;
    }
    *count = 2;
    return LWP_DONE;
}

static bool is_in_conform(void) {
    char line[4096] = {0};
    FILE *file = fopen("/proc/self/cmdline", "r");
    if (!file || !fread(line, 1, sizeof line - 2, file)) abort();
    fclose(file);
    return !strcmp(line + strlen(line) + 1, "conform");
}

static lwp_status faulty_commit(lwp_handle handle, lwp_link_id id, lwp_head head, size_t length, uint32_t may_hold) {
    if (length >= LONG) {
        if (fault == CRASH) abort();
        while (fault == HANG || (fault == HANG_OUTSIDE_CONFORM && !is_in_conform())) pause();
        if (fault == WRONG_BYTE) ((struct port *)handle)->links[id]->out.data[LONG - 1] ^= 1;
    }
    return commit(handle, id, head, length, may_hold);
}

static lwp_status faulty_poll(lwp_handle port, lwp_event *events, size_t stride, uint32_t capacity, uint32_t thorough) {
    lwp_status count = poll_port(port, events, stride, capacity, thorough), kept = 0;
    for (lwp_status at = 0; at < count; at++)
        if (fault != DEAF || events[at].kind != LWP_EVENT_LINK_DOWN) events[kept++] = events[at];
    return count < 0 ? count : kept;
}

const lwp_table *ENTRY(void) {
    static lwp_table dressed;
    dressed = table;
    dressed.name = (lwp_bytes){(const uint8_t *)NAME, strlen(NAME)};
    dressed.settings = with_keepalive;
    dressed.discover = two_ports;
    dressed.commit = faulty_commit;
    dressed.poll = faulty_poll;
    return &dressed;
}
