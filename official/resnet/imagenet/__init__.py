"""The data, the preprocessing and the upstream names of imagenet_main."""
