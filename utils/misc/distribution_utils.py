"""Batch arithmetic for several replicas."""

from official.utils.errors import InputError


def per_device_batch_size(batch_size: int, num_gpus: int) -> int:
    """Returns the batch size per replica. Raises ValueError if the batch does not divide evenly."""
    return divide_batch(batch_size, max(1, num_gpus), f"{num_gpus} replicas")


def divide_batch(batch_size: int, parts: int, what: str) -> int:
    """Returns batch_size / parts. A remainder raises an InputError that calls the parts `what`."""
    size, remainder = divmod(batch_size, parts)
    if remainder:
        raise InputError(
            f"batch_size {batch_size} does not divide among {what}; "
            f"try --batch_size={batch_size - remainder or parts}"
        )
    return size
