"""The data, the fast recipes and the upstream names of cifar10_main."""
