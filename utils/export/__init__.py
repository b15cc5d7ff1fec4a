"""Writes SavedModels, and Keras, LiteRT and ONNX files."""
