"""Matrix products, and the contraction that convolution shares with them."""
