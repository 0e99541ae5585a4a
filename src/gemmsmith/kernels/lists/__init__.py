"""Kernels for a list of products in one launch. Each is a dense kernel whose parameters vary by entry."""
