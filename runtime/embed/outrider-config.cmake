# find_package(outrider) gives the target outrider::outrider. `python -m runtime.embed` prints this folder.
# The library finds its Python from where it lies, so link to it in place and do not copy it.
if(NOT TARGET outrider::outrider)
  add_library(outrider::outrider SHARED IMPORTED)
  set_target_properties(outrider::outrider PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/liboutrider.so"
    IMPORTED_SONAME liboutrider.so
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}/include")
endif()
