"""Plain torch kernels: the CPU back end, and the oracle for their Triton twins."""
