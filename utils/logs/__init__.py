"""Console output, benchmark logs and the hooks that write them."""
