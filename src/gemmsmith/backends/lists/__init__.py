"""Plans one launch for a list of products, each with its own sizes, strides and scalars."""
