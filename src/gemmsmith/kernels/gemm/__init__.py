"""The tensor-core GEMM: a main loop for each GPU generation, and the parts that plug into it."""
