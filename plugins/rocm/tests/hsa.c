/* What src/api.rs takes HSA to be, which compiles only if AMD's headers agree. */
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

_Static_assert(HSA_AMD_LINK_INFO_TYPE_PCIE == 2, "PCIE");
_Static_assert(HSA_SYSTEM_INFO_VERSION_MAJOR == 0, "MAJOR_VERSION");
_Static_assert(sizeof(hsa_status_t) == 4 && sizeof(hsa_system_info_t) == 4, "the enumerations");

hsa_status_t (*const get_info)(hsa_system_info_t, void *) = hsa_system_get_info;
hsa_status_t (*const export_dmabuf)(const void *, size_t, int *, uint64_t *) = hsa_amd_portable_export_dmabuf;
