"""From a call of a product to its launches: its checks, its `Problem`, and the caches of the hot path."""
