"""The installed C interface: its library, its headers and its CMake package."""
