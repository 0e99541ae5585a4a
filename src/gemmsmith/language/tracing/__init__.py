"""The trace in progress, and the stand-ins for values and buffers that a kernel's author holds."""
