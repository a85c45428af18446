# Finds a dependency's headers. An installed copy comes first, and then the pinned release, which
# FetchContent downloads and checks. Where only a package mirror can be reached, the Debian package
# stands in for the release. Nothing needs root, and all goes into SAMEBITS_DEPENDENCY_DIR.

include(FetchContent)

set(SAMEBITS_DEPENDENCY_DIR "${PROJECT_BINARY_DIR}/dependencies"
    CACHE PATH "Where fetched dependencies are kept")
option(SAMEBITS_FETCH_ALL "Fetch dependencies even if they are installed" OFF)

# Unpacks an archive into <SAMEBITS_DEPENDENCY_DIR>/<name>. A wrong hash stops the configuration.
function(_samebits_fetch_content name url sha256)
  set(FETCHCONTENT_BASE_DIR "${SAMEBITS_DEPENDENCY_DIR}/fetch_content")
  # The prefix keeps it apart from a parent project's own copy. SOURCE_SUBDIR names no directory,
  # because the dependency's own CMakeLists.txt would add its targets and its files to our install.
  FetchContent_Declare(samebits_${name}
    URL "${url}" URL_HASH SHA256=${sha256} TLS_VERIFY ON INACTIVITY_TIMEOUT 20
    SOURCE_DIR "${SAMEBITS_DEPENDENCY_DIR}/${name}" SOURCE_SUBDIR not-built)
  FetchContent_MakeAvailable(samebits_${name})
endfunction()

# Unpacks a package into `directory`, or leaves no such directory. apt checks the signatures.
function(_samebits_fetch_debian directory package)
  find_program(SAMEBITS_APT_GET apt-get)
  if(NOT SAMEBITS_APT_GET)
    return()
  endif()
  set(state "${SAMEBITS_DEPENDENCY_DIR}/apt")
  set(apt "${SAMEBITS_APT_GET}" -qq "-oDir::State::Lists=${state}" "-oDir::Cache=${state}")
  file(GLOB lists "${state}/*Packages*")
  if(NOT lists)
    file(MAKE_DIRECTORY "${state}/partial")
    execute_process(COMMAND ${apt} update OUTPUT_QUIET ERROR_QUIET)
  endif()
  file(MAKE_DIRECTORY "${directory}.partial")
  execute_process(COMMAND ${apt} download "${package}" WORKING_DIRECTORY "${directory}.partial"
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(NOT failed)
    file(GLOB archives "${directory}.partial/*.deb")
    foreach(archive IN LISTS archives)
      execute_process(COMMAND dpkg -x "${archive}" "${directory}.partial"
                      COMMAND_ERROR_IS_FATAL ANY)
    endforeach()
    file(RENAME "${directory}.partial/usr" "${directory}")
  endif()
  file(REMOVE_RECURSE "${directory}.partial")
endfunction()

# Sets <name>_HEADERS to the directory that holds HEADER. In a release, that is its SUBDIRECTORY.
function(samebits_locate name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;URL;SHA256;SUBDIRECTORY;DEBIAN" "")
  if(NOT SAMEBITS_FETCH_ALL)
    find_path(${name}_HEADERS "${arg_HEADER}")
  endif()
  if(${name}_HEADERS)
    return()
  endif()
  set(directory "${SAMEBITS_DEPENDENCY_DIR}/${name}")
  if(NOT EXISTS "${directory}")
    message(STATUS "Fetching ${name}")
    # FetchContent cannot go on after a failed download, so ask first whether the URL answers.
    file(DOWNLOAD "${arg_URL}" RANGE_START 0 RANGE_END 0 INACTIVITY_TIMEOUT 20 TLS_VERIFY ON
         STATUS status)
    list(POP_FRONT status unreachable reason)
    if(unreachable)
      message(STATUS "Cannot reach ${arg_URL} (${reason}): trying Debian's ${arg_DEBIAN}")
      _samebits_fetch_debian("${directory}" "${arg_DEBIAN}")
      if(NOT EXISTS "${directory}")
        message(FATAL_ERROR "${name} is not installed and could not be fetched from ${arg_URL}. "
                            "Install it (on Debian and Ubuntu: ${arg_DEBIAN}).")
      endif()
    endif()
  endif()
  if(EXISTS "${directory}/share/doc")  # every Debian package has it, and none of the releases
    set(${name}_HEADERS "${directory}/include" PARENT_SCOPE)
  else()
    _samebits_fetch_content(${name} "${arg_URL}" ${arg_SHA256})
    set(${name}_HEADERS "${directory}/${arg_SUBDIRECTORY}" PARENT_SCOPE)
  endif()
endfunction()

# A target for a dependency that is only headers.
function(samebits_header_library name)
  samebits_locate(${name} ${ARGN})
  add_library(dependency::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(dependency::${name} INTERFACE "${${name}_HEADERS}")
endfunction()

# Sets <name>_HEADERS to SUBDIRECTORY of a wheel. pip downloads it, since pip knows the user's index.
function(samebits_locate_in_wheel name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;REQUIREMENT;SHA256;SUBDIRECTORY" "")
  if(${name}_HEADERS)
    return()
  endif()
  string(REPLACE "==" "-" release "${arg_REQUIREMENT}")
  set(archive "${SAMEBITS_DEPENDENCY_DIR}/${release}.zip")  # FetchContent does not know .whl
  if(NOT EXISTS "${archive}")
    message(STATUS "Fetching ${name}")
    find_package(Python REQUIRED COMPONENTS Interpreter)
    # A build's own Python often has no pip, and one that pip runs is kept from seeing it.
    set(clean "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH --unset=PYTHONHOME)
    set(work "${archive}.partial")
    set(download -m pip download --quiet --no-deps --only-binary :all: --dest "${work}"
                 "${arg_REQUIREMENT}")
    execute_process(COMMAND ${clean} "${Python_EXECUTABLE}" ${download}
                    RESULT_VARIABLE failed ERROR_QUIET)
    if(failed)
      execute_process(COMMAND ${clean} "${Python_EXECUTABLE}" -m venv "${work}/venv")
      execute_process(COMMAND ${clean} "${work}/venv/bin/python" ${download} RESULT_VARIABLE failed)
    endif()
    if(failed)
      message(FATAL_ERROR "pip could not fetch ${arg_REQUIREMENT}. Set ${name}_HEADERS to the "
                          "directory that holds ${arg_HEADER}.")
    endif()
    file(GLOB wheel "${work}/*.whl")
    file(RENAME "${wheel}" "${archive}")
    file(REMOVE_RECURSE "${work}")
  endif()
  _samebits_fetch_content(${name} "${archive}" ${arg_SHA256})
  set(${name}_HEADERS "${SAMEBITS_DEPENDENCY_DIR}/${name}/${arg_SUBDIRECTORY}" PARENT_SCOPE)
endfunction()
