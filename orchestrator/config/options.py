"""Groups of options, declared once as dataclasses for the commands and the Python API."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def described(text: str, metavar: str | None = None, default: Any = None, **command: Any) -> Any:
    """A field that is also a command-line option, which may have its own `flag` and `type`."""
    return dataclasses.field(default=default, metadata={"help": text, "metavar": metavar} | command)


def with_keywords[Result](
    function: Callable[..., Result],
    annotate: Callable[[dataclasses.Field[Any]], Any] = lambda field: field.type,
) -> Callable[..., Result]:
    """`function`, taking the fields of each of its dataclass parameters as parameters."""
    signature = inspect.signature(function)
    parameters, groups = [], {}
    for name, parameter in signature.parameters.items():
        group = parameter.annotation
        if not (isinstance(group, type) and dataclasses.is_dataclass(group)):
            parameters.append(parameter)
            continue
        groups[name] = group
        parameters += [
            parameter.replace(name=field.name, default=field.default, annotation=annotate(field))
            for field in dataclasses.fields(group)
        ]
    flat = signature.replace(parameters=parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        given = flat.bind(*arguments, **keywords).arguments
        for name, group in groups.items():
            own = [field.name for field in dataclasses.fields(group) if field.name in given]
            given[name] = group(**{key: given.pop(key) for key in own})
        return function(**given)

    call.__signature__ = flat  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
