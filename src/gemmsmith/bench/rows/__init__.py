"""The kinds of row other than a plain product: for each its operands, our call and its peers."""
