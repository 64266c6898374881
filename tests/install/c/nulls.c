/* Sound arguments for every function. The test writes a call for each pointer in the header, with that one null. */
#include "rig.h"

static uint64_t zeros[64];
static const size_t one = 1;

int main(void) {
    laneway_region *region;
    laneway_remote *remote;
    laneway_bytes key;
    laneway_span memory;
    laneway_group group;
    open_sides();
    SUCCEEDS(laneway_register(far.context, zeros, sizeof zeros, LANEWAY_ACCESS_ALL, &region));
    SUCCEEDS(laneway_region_key(region, &key));
    SUCCEEDS(laneway_remote_open(near.context, key.data, key.length, &memory, &remote));
    SUCCEEDS(laneway_group_join(near.worker, "127.0.0.1:0", 0, one, &group));
    /* The calls */
    close_sides();
    return 0;
}
