"""Our ResNet-20 on CIFAR-10, or ResNet-18, -34 or -50 on random images, in PyTorch."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers import common

BLOCKS = {18: (2, 2, 2, 2), 20: (3, 3, 3), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, first: bool, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        steps = [each for shape in shapes for each in (conv_norm(*shape), nn.ReLU(inplace=True))]
        self.branch = nn.Sequential(*steps[:-1])
        self.shortcut = conv_norm(inputs, self.outputs, 1, stride) if first else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet(depth: int) -> nn.Module:
    deep = depth != 20
    width = channels = 64 if deep else 16
    steps = [conv_norm(3, width, 7, 2) if deep else conv_norm(3, width, 3), nn.ReLU(inplace=True)]
    steps += [nn.MaxPool2d(3, 2, 1)] if deep else []
    for stage, count in enumerate(BLOCKS[depth]):
        for index in range(count):
            stride = 2 if stage and not index else 1
            steps.append(Block(channels, width * 2**stage, stride, not index, depth == 50))
            channels = steps[-1].outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1001 if deep else 10)]
    return nn.Sequential(*steps, *head)


def cifar10_batches(data_dir: Path, size: int) -> Batches:
    """Augmented a batch at a time, which is faster than a DataLoader."""
    images, labels = map(torch.from_numpy, common.read_cifar10(data_dir))
    padded = functional.pad(images, (4, 4, 4, 4)).permute(0, 2, 3, 1).contiguous()
    span = torch.arange(32)
    while True:
        for rows in torch.randperm(len(labels)).split(size)[:-1]:
            top, left = torch.randint(9, (2, size, 1))
            columns = left + torch.where(torch.rand(size, 1) < 0.5, span, 31 - span)
            batch = padded[rows[:, None, None], (top + span)[:, :, None], columns[:, None]].float()
            deviation, mean = torch.std_mean(batch, (1, 2, 3), correction=0, keepdim=True)
            yield ((batch - mean) / deviation).permute(0, 3, 1, 2), labels[rows]


def random_batches(size: int) -> Batches:
    images = torch.randn(size, 224, 224, 3).permute(0, 3, 1, 2)
    while True:
        yield images, torch.randint(1001, (size,))


def main() -> None:
    parser = common.parser()
    parser.add_argument("--depth", type=int, choices=BLOCKS, required=True)
    parser.add_argument("--channels_first", action="store_true", help="PyTorch's default layout")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    layout = torch.contiguous_format if options.channels_first else torch.channels_last
    size = options.batch_size
    batches = (
        cifar10_batches(options.data_dir, size) if options.depth == 20 else random_batches(size)
    )
    model = resnet(options.depth).to(memory_format=layout)
    model = torch.compile(model) if options.compile else model
    rate = 0.1 if options.depth == 20 else 0.001
    optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=2e-4, fused=True)

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.dtype == "bf16"):
            loss = functional.cross_entropy(model(images.contiguous(memory_format=layout)), labels)
        loss.backward()
        optimizer.step()

    common.time_steps(options, step)


if __name__ == "__main__":
    main()
