"""Exports a trained BERT, and applies it to raw text."""
