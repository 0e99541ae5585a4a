"""One launch for a list of products, each with its own sizes, strides and scalars.

The kernel is the dense one with a value of every parameter for each product, so its spec may promise only
what holds for all of them. Its tiling is the one that suits a batch of the list's typical product.
"""
