"""Kernels: one interface, and a back end for each kind of device."""
