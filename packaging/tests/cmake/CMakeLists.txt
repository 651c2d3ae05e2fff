cmake_minimum_required(VERSION 3.13)
project(uses_kerf CXX)

find_package(kerf 0.1 REQUIRED)
add_link_options(LINKER:--as-needed LINKER:--gc-sections)

add_executable(shared main.cc)
target_link_libraries(shared PRIVATE kerf::kerf)

add_executable(static main.cc)
target_link_libraries(static PRIVATE kerf::static)
