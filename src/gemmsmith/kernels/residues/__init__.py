"""The passes around the int8 products that stand for one of float64 or complex128."""
