"""Settings, and the flags and files that set them."""
