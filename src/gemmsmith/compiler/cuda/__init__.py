"""The CUDA printer: Machine IR as C++ with inline PTX. The text needs no headers."""
