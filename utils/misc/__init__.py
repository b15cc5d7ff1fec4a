"""Small helpers under the names that tensorflow/models gave them."""
