"""The binding to JAX."""
