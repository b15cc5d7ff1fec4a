"""The ImageNet recipe's training input alone, as a contender."""

from benchmarks.peers import common
from official.resnet import imagenet_main
from official.utils import RunSettings
from official.utils.data.input_fn import without_autotuner
from official.utils.training.devices import runtime, strategy


def main() -> None:
    options = common.parser().parse_args()
    runtime.tune(RunSettings(), strategy.Placement("CPU"))
    dataset = imagenet_main.input_fn(True, options.data_dir, options.batch_size, num_epochs=None)
    batches = iter(without_autotuner(dataset))
    common.time_steps(options, lambda: next(batches))


if __name__ == "__main__":
    main()
