/* Finds libucp.so.0 as a program that was built for UCX does, says which file that is, and makes one call. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

typedef signed char read_config(const char *prefix, const char *file, void **config);

int main(void) {
    void *library = dlopen("libucp.so.0", RTLD_NOW), *config = NULL;
    void *function = library ? dlsym(library, "ucp_config_read") : NULL;
    Dl_info about;
    char file[4096];
    if (!function || !dladdr(function, &about) || !realpath(about.dli_fname, file)) return 1;
    if (((read_config *)function)(NULL, NULL, &config) || !config) return 2;
    printf("%s has read its configuration\n", file);
    return 0;
}
