"""Plans as data: their steps, the algorithms that emit them, and binding them to a device."""
