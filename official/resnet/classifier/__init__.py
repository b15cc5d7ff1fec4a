"""What cifar10_main and imagenet_main share: settings, optimizers and initial weights."""
