"""Products on the CPU: BLAS where it serves, and generated vector code where it does not."""
