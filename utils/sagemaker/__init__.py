"""Starts training jobs on Amazon SageMaker. It has never run on AWS, only against a stand-in."""
