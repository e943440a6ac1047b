"""The back end for GPUs. With TRITON_INTERPRET=1 the same kernels run, slowly, on a CPU."""
