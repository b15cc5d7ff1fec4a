"""Converts what a user wrote to the type of the setting that it is for."""

import contextlib
import dataclasses
import decimal
import functools
import re
import typing
from collections.abc import Mapping
from typing import Any

import pydantic

from official.utils.errors import InputError

_EXPONENT = re.compile(r"(?<![^\s,])[-+]?\d{1,20}(\.\d*)?[eE][-+]?\d\d?(?![^\s,])")


def converted(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Converts each value to the type of that field of `cls`, and checks it by itself."""
    result = {}
    for name, value in values.items():
        try:
            result[name] = _validated(_adapters(cls)[name], value)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            if isinstance(own := fault.get("ctx", {}).get("error"), InputError):
                raise InputError(f"{name}: {own}") from None
            reason = fault["msg"].removeprefix("Input ")
            raise InputError(f"{name} {reason}; got {value!r:.80}") from None
        if isinstance(value, bool) and not isinstance(result[name], bool):
            raise InputError(f"{name} should not be true or false; got {value!r}")
    return result


def _validated(adapter: pydantic.TypeAdapter[Any], value: Any) -> Any:
    """Where the type refuses a text such as 1e5, it gets the whole number that this stands for."""
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError:
        spelled = _spelled_out(value)
        is_whole = isinstance(spelled, str) and re.fullmatch(r"-?\d{1,30}", spelled)
        for each in (spelled, int(spelled)) if is_whole else (spelled,):
            with contextlib.suppress(pydantic.ValidationError):
                return adapter.validate_python(each)
        raise


def _spelled_out(value: Any) -> Any:
    def digits(match: re.Match[str]) -> str:
        number = decimal.Decimal(match[0])
        return str(int(number)) if number == int(number) else match[0]

    if isinstance(value, list | tuple):
        return [_spelled_out(each) for each in value]
    return _EXPONENT.sub(digits, value) if isinstance(value, str) else value


def _with_checks(hint: Any, inherited: Any) -> Any:
    """A subclass that writes `model_dir: str` or `batch_size: int` means a path, or a size."""
    for each in (inherited, *typing.get_args(inherited)):
        if typing.get_origin(each) is typing.Annotated and typing.get_args(each)[0] is hint:
            return each
    return hint


@functools.cache
def _adapters(cls: Any) -> dict[str, pydantic.TypeAdapter[Any]]:
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        declared = typing.get_type_hints(base, include_extras=True)
        hints |= {name: _with_checks(hint, hints.get(name)) for name, hint in declared.items()}
    config = pydantic.ConfigDict(
        allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True
    )
    return {
        field.name: pydantic.TypeAdapter(hints[field.name], config=config)
        for field in dataclasses.fields(cls)
    }
