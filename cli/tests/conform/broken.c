/* The plugin in the library SOUND, with the one fault that FAULT names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <laneway_plugin.h>

#ifndef FAULT
#define FAULT NONE
#define SOUND ""
#define ENTRY ""
#endif

enum fault {
    NONE,
    REORDERING,
    FALSE_FRAME_LIMIT,
    FALSE_SIZE_LIMIT,
    FALSE_LIST_LIMIT,
    FALSE_CLAIM,
    UNKNOWN_MEMORY,
    LOST_COMPLETION,
    WRONG_REDUCTION,
    CRASH,
    CRASH_IN_DISCOVERY,
    EXIT,
    HANG,
    CHATTER,
    NEWER_MAJOR,
    SHIFTED_TABLE,
    MISSING_FUNCTION,
};

static volatile enum fault fault = FAULT;
static lwp_table sound;

static lwp_status discover(const lwp_host *host, lwp_array values, lwp_device *devices, size_t stride, size_t *count) {
    static lwp_capability claims[2];
    if (fault == CRASH_IN_DISCOVERY) abort();
    if (fault == CHATTER) printf("{\"Refused\": \"chatter\"}\n");
    lwp_status status = sound.discover(host, values, devices, stride, count);
    claims[0] = claims[1] = *(const lwp_capability *)devices->capabilities.first;
    if (fault == FALSE_FRAME_LIMIT) claims[0].max_size *= 2;
    if (fault == FALSE_CLAIM) claims[1].operation = LWP_OPERATION_GET;
    if (fault == UNKNOWN_MEMORY) claims[1].operation = LWP_OPERATION_OFFER, claims[1].source.kind[0] = 'p';
    if (fault == FALSE_FRAME_LIMIT || fault == FALSE_CLAIM || fault == UNKNOWN_MEMORY)
        devices->capabilities = (lwp_array)LWP_ARRAY_OF(claims);
    return status;
}

static lwp_status poll_port(lwp_handle port, lwp_event *events, size_t stride, uint32_t capacity, uint32_t thorough) {
    lwp_status count = sound.poll(port, events, stride, capacity, thorough), kept = 0;
    for (lwp_status at = 0; at < count; at++)
        if (fault != LOST_COMPLETION || events[at].kind != LWP_EVENT_COMPLETION) events[kept++] = events[at];
    if (fault == REORDERING && kept > 1 && events[0].kind == LWP_EVENT_FRAME && events[1].kind == LWP_EVENT_FRAME) {
        lwp_event first = events[0];
        events[0] = events[1];
        events[1] = first;
    }
    return kept;
}

static lwp_status send_bulk(lwp_handle port, lwp_link_id link, lwp_head head, lwp_bytes prefix, const lwp_span *body,
                            size_t count, lwp_token token) {
    if (fault == FALSE_SIZE_LIMIT && body->length >> 24) return LWP_CODE_INVALID;
    return sound.send_bulk(port, link, head, prefix, body, fault == FALSE_LIST_LIMIT && count > 8 ? 8 : count, token);
}

static lwp_status reduce(lwp_handle port, lwp_array work, const lwp_class *class_, lwp_token token) {
    lwp_reduction first = *(const lwp_reduction *)work.first;
    if (fault != WRONG_REDUCTION || first.operation != 4) return sound.reduce(port, work, class_, token);
    first.operation = 3;
    return sound.reduce(port, (lwp_array){&first, 1, sizeof first}, class_, token);
}

static void close_link(lwp_handle port, lwp_link_id link, uint32_t graceful) {
    if (fault == CRASH) raise(SIGSEGV), raise(SIGSEGV); /* Rust's handler lets the first pass. */
    if (fault == EXIT) exit(0);
    while (fault == HANG) pause();
    sound.close(port, link, graceful);
}

const lwp_table *laneway_plugin_broken(void) {
    static lwp_table tables[2];
    lwp_entry entry = (lwp_entry)dlsym(dlopen(SOUND, RTLD_NOW), ENTRY);
    lwp_table table = sound = *entry();
    table.name = (lwp_bytes)LWP_TEXT("broken");
    table.discover = discover;
    table.poll = poll_port;
    table.send_bulk = sound.send_bulk ? send_bulk : NULL;
    table.close = sound.close ? close_link : NULL;
    table.reduce = sound.reduce ? reduce : NULL;
    if (fault == NEWER_MAJOR) table.major++;
    if (fault == MISSING_FUNCTION) table.commit = NULL;
    tables[0] = table;
    /* As if its header had one more word before the name. */
    if (fault == SHIFTED_TABLE) memcpy((char *)tables + 16, &table.name, sizeof table - 8);
    return tables;
}
