"""The passes that prepare float32 operands for tensor cores, as sums of narrow slices."""
