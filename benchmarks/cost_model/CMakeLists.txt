# Times the GEMM's plans and fits the cost model to them. It needs the library's internals.
add_library(samebits_cost_fit STATIC fit.cpp)
target_include_directories(samebits_cost_fit PUBLIC ..)
target_link_libraries(samebits_cost_fit PUBLIC samebits_internal)

add_executable(samebits_cost_model main.cpp sweep.cpp)
target_link_libraries(samebits_cost_model PRIVATE samebits_cli samebits_cost_fit)

target_sources(samebits_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp/cost_model_test.cpp)
target_link_libraries(samebits_tests PRIVATE samebits_cost_fit)
