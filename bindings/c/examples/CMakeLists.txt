cmake_minimum_required(VERSION 3.13)
project(laneway_examples C)

find_package(laneway 0.1 REQUIRED)

add_executable(pair pair.c)
target_link_libraries(pair laneway::laneway)

add_executable(pair_static pair.c)
target_link_libraries(pair_static laneway::static)

include(CheckLanguage)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
    enable_language(Fortran)
    add_executable(hello hello.f90 ${laneway_FORTRAN_SOURCE})
    target_link_libraries(hello laneway::laneway)
endif()
