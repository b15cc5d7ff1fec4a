"""Checks a request against botocore's model of the service, with no credentials or network.

botocore itself checks types and lower bounds, and leaves the rest for AWS to refuse.
"""

import re
from collections.abc import Iterator
from typing import Any

import botocore.session
from botocore.validate import ParamValidator

from official.utils.errors import InputError
from official.utils.flags.settings import suggestion
from official.utils.sagemaker.launch import Request


def checked(requests: list[Request]) -> list[Request]:
    """Returns the requests, or raises an InputError for the first fault in any of them."""
    model = botocore.session.get_session().get_service_model("sagemaker")
    shape = model.operation_model("CreateTrainingJob").input_shape
    for request in requests:
        report = ParamValidator().validate(request, shape)
        faults = [report.generate_report()] if report.has_errors() else _faults(request, shape, "")
        for fault in faults:
            raise InputError(f"SageMaker would refuse the job: {fault.lstrip('.')}")
    return requests


def _faults(value: Any, shape: Any, where: str) -> Iterator[str]:
    rules = shape.metadata
    size, unit = (value, "") if isinstance(value, int) else (len(value), " long")
    if size > rules.get("max", size):
        yield f"{where} is {size}{unit}, and the limit is {rules['max']}"
    if value not in rules.get("enum", [value]):
        yield f"{where} cannot be {value!r}{suggestion(value, rules['enum'])}"
    if "pattern" in rules and not re.fullmatch(rules["pattern"], value):
        yield f"{where} is {value!r:.80}, and must match {rules['pattern']}"
    if shape.type_name == "structure":
        for key, inner in value.items():
            yield from _faults(inner, shape.members[key], f"{where}.{key}")
    elif shape.type_name == "list":
        for index, inner in enumerate(value):
            yield from _faults(inner, shape.member, f"{where}[{index}]")
    elif shape.type_name == "map":
        for key, inner in value.items():
            yield from _faults(key, shape.key, f"a key of {where.lstrip('.')}")
            yield from _faults(inner, shape.value, f"{where}.{key}")
