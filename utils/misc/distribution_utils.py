"""Batch arithmetic for several replicas."""

from official.utils.errors import InputError


def per_device_batch_size(batch_size: int, num_gpus: int) -> int:
    """Each replica's share of a global batch. A remainder is a ValueError."""
    return divide_batch(batch_size, max(1, num_gpus), f"{num_gpus} replicas")


def divide_batch(batch_size: int, parts: int, what: str) -> int:
    """The size of each of `parts` equal parts, which the error calls `what`."""
    size, remainder = divmod(batch_size, parts)
    if remainder:
        raise InputError(
            f"batch_size {batch_size} does not divide among {what}; "
            f"try --batch_size={batch_size - remainder or parts}"
        )
    return size
