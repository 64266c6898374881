/* Sound arguments for every function. The test writes a call for each pointer in the header, with that one null. */
#include "rig.h"

static uint64_t zeros[64];

int main(void) {
    laneway_region *region;
    laneway_remote *remote;
    laneway_bytes key;
    laneway_span memory;
    open_sides();
    SUCCEEDS(laneway_register(far.context, zeros, sizeof zeros, LANEWAY_ACCESS_ALL, &region));
    SUCCEEDS(laneway_region_key(region, &key));
    SUCCEEDS(laneway_remote_open(near.context, key.data, key.length, &memory, &remote));
    /* The calls */
    close_sides();
    return 0;
}
