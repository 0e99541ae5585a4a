"""Builds, caches and launches kernels on a real or simulated GPU, and manages its memory and streams.

The layers above see `protocols.Gpu`, which is a `card` or `simulated`. On a card:

    load      binaries -> cache and serialise, or nvrtc
    prepare   binding -> tensor_maps -> launcher or list_launcher -> driver
    script    binding -> tensor_maps -> launcher -> native.program -> native.launcher -> driver
"""
