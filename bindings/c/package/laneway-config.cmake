# laneway::laneway is the shared library, laneway::static the static one, and laneway::plugin the header for plugins.
# A Fortran program adds ${laneway_FORTRAN_SOURCE} to its sources.

get_filename_component(_laneway_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_laneway_prefix "${_laneway_prefix}/../../.." ABSOLUTE)
set(laneway_FORTRAN_SOURCE "${_laneway_prefix}/include/laneway.f90")
set(laneway_PLUGIN_DIR "${_laneway_prefix}/lib/laneway")

if(NOT TARGET laneway::laneway)
    add_library(laneway::laneway SHARED IMPORTED)
    set_target_properties(laneway::laneway PROPERTIES
        IMPORTED_LOCATION "${_laneway_prefix}/lib/liblaneway.so.1"
        IMPORTED_SONAME liblaneway.so.1)

    add_library(laneway::static STATIC IMPORTED)
    set_target_properties(laneway::static PROPERTIES
        IMPORTED_LOCATION "${_laneway_prefix}/lib/liblaneway.a"
        INTERFACE_LINK_LIBRARIES "-Wl,--gc-sections;pthread;dl;rt;util;m")

    add_library(laneway::plugin INTERFACE IMPORTED)
    set_target_properties(laneway::laneway laneway::static laneway::plugin PROPERTIES
        INTERFACE_INCLUDE_DIRECTORIES "${_laneway_prefix}/include")
endif()
unset(_laneway_prefix)
