"""Our DCGAN in PyTorch: the same layers, and both updates from one forward pass."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers import common

NOISE_DIM = 64


def dense(inputs: int, outputs: int, activation: nn.Module) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), activation
    )


def down(inputs: int, outputs: int, size: int, *, norm: bool = True) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, 2, (size - 1) // 2, bias=not norm)
    return nn.Sequential(conv, *[nn.BatchNorm2d(outputs)] * norm, nn.LeakyReLU(0.2, inplace=True))


def up(inputs: int, outputs: int, size: int) -> nn.Module:
    conv = nn.ConvTranspose2d(inputs, outputs, size, 2, (size - 1) // 2, size % 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def networks(dataset: str) -> tuple[nn.Module, nn.Module]:
    if dataset == "mnist":
        generator = [dense(NOISE_DIM, 1024, nn.ReLU()), dense(1024, 6272, nn.ReLU())]
        generator += [
            nn.Unflatten(1, (128, 7, 7)),
            up(128, 64, 4),
            nn.ConvTranspose2d(64, 1, 4, 2, 1),
        ]
        critic = [down(1, 64, 4, norm=False), down(64, 128, 4), nn.Flatten()]
        critic += [dense(6272, 1024, nn.LeakyReLU(0.2)), nn.Linear(1024, 1)]
    else:
        generator = [dense(NOISE_DIM, 4096, nn.ReLU()), nn.Unflatten(1, (256, 4, 4))]
        generator += [up(256, 128, 5), up(128, 64, 4), nn.ConvTranspose2d(64, 3, 4, 2, 1)]
        critic = [down(3, 64, 5, norm=False), down(64, 128, 5), down(128, 256, 5)]
        critic += [nn.Flatten(), nn.Linear(4096, 1)]
    return nn.Sequential(*generator, nn.Tanh()), nn.Sequential(*critic)


def read_mnist(data_dir: Path) -> np.ndarray:
    path = next(data_dir.rglob("train-images?idx3-ubyte"))
    return np.fromfile(path, np.uint8, offset=16).reshape(-1, 1, 28, 28)


def main() -> None:
    parser = common.parser()
    parser.add_argument("--dataset", choices=("mnist", "cifar"), required=True)
    options = parser.parse_args()
    is_mnist, size = options.dataset == "mnist", options.batch_size
    pixels = read_mnist(options.data_dir) if is_mnist else common.read_cifar10(options.data_dir)[0]
    images = torch.from_numpy(pixels)
    layout = torch.channels_last
    generator, critic = (each.to(memory_format=layout) for each in networks(options.dataset))
    own, theirs = list(generator.parameters()), list(critic.parameters())
    optimizer = torch.optim.Adam(own + theirs, 2e-4, (0.5, 0.999), fused=True)

    def step() -> None:
        real = images[torch.randint(len(images), (size,))].to(torch.float32, memory_format=layout)
        on_real, on_fake = critic(real / 127.5 - 1), critic(generator(torch.randn(size, NOISE_DIM)))
        optimizer.zero_grad()
        functional.softplus(-on_fake).mean().backward(inputs=own, retain_graph=True)
        (functional.softplus(-on_real) + functional.softplus(on_fake)).mean().backward(
            inputs=theirs
        )
        optimizer.step()

    common.time_steps(options, step)


if __name__ == "__main__":
    main()
