/* Calls the functions of libucs that UCXX does, with more arguments of each kind than registers hold. */
#include <stdio.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

int main(void) {
    static ucs_log_component_config_t component = {
        .log_level = UCS_LOG_LEVEL_WARN, .name = "CLIENT", .file_filter = "*"};
    ucs_log_dispatch("client.c", 7, "main", UCS_LOG_LEVEL_WARN, &component,
                     "said %d %s %lu %c%% %g %g %g %g %g %g %g %g %g %d", -1, "two", 3UL, '4', 0.5, 1.5, 2.5, 3.5, 4.5,
                     5.5, 6.5, 7.5, 8.5, 9);
    printf("status: %s\n", ucs_status_string(UCS_ERR_TIMED_OUT));
    return 0;
}
