"""Passes into and out of the buffers of `core.quantization`, at the speed of memory."""
