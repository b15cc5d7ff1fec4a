"""The same work in other frameworks. They never import `official`, which tunes TensorFlow."""
