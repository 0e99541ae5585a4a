"""The public products. Each takes its keywords apart and hands them to `products/` or `autodiff/`."""
