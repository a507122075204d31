"""Describes the public names of a package, whichever of its modules defines them."""

import dataclasses
import inspect
import types
import typing

import msgspec
import numpy as np
from numpy.typing import NDArray

_PROTOCOLS = {"__iter__", "__next__", "__enter__", "__exit__", "__await__"}
_PROTOCOLS |= {"__aiter__", "__anext__", "__aenter__", "__aexit__"}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def describe_package(package):
    return _Describer({name: getattr(package, name) for name in package.__all__}).describe()


class _Describer:
    def __init__(self, public):
        self._public = public
        self._described = {}

    def describe(self):
        for name, value in self._public.items():
            if inspect.isclass(value):
                self._add_class(name, value)
            elif callable(value):
                self._described[name] = self._function(name, value, None)
            else:
                self._described[name] = {"kind": type(value).__name__}
        return dict(sorted(self._described.items()))

    def _add_class(self, name, cls):
        """A class that is neither an error nor a record is made by the library alone."""
        self._described[name] = entry = {}
        if issubclass(cls, BaseException):
            entry |= {"code": cls.code, "bases": [base.__name__ for base in cls.__mro__[1:-1]]}
            return
        fields = _fields(cls)
        if fields:
            entry |= self._record(name, cls, fields)
        for member, value in inspect.getmembers(cls):
            if member in fields or (member[0] == "_" and member not in _PROTOCOLS):
                continue
            path = f"{name}.{member}"
            if member[0] == "_":
                self._described[path] = {}
            elif isinstance(value, property):
                gives = self._union(self._hints(value.fget)["return"], path, cls)
                self._described[path] = {"kind": "property", "gives": gives}
            elif inspect.isfunction(value):
                self._described[path] = self._function(path, value, cls)

    def _record(self, name, cls, defaults):
        hints, parameters = self._hints(cls), inspect.signature(cls).parameters
        fields = {
            field: _place(parameters, field)
            | {"gives": self._union(hints[field], f"{name}.{field}", cls)}
            | default
            for field, default in defaults.items()
        }
        return {
            "kind": "dataclass" if dataclasses.is_dataclass(cls) else "struct",
            "required": [field for field, default in defaults.items() if not default],
            "fields": fields,
        }

    def _function(self, name, function, owner):
        hints = self._hints(function)
        parameters = dict(list(inspect.signature(function).parameters.items())[bool(owner) :])
        described, required = {}, []
        for key, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                (options,) = typing.get_args(hints[key])
                required += sorted(options.__required_keys__)
                for option, hint in self._hints(options).items():
                    described[option] = {"takes": self._union(hint, name, owner)}
                continue
            entry = _place(parameters, key) | {"takes": self._union(hints[key], name, owner)}
            if parameter.default is not parameter.empty:
                entry["default"] = _spell(parameter.default)
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                required.append(key)
            described[f"{key}/" if parameter.kind is parameter.POSITIONAL_ONLY else key] = entry
        return {
            "kind": "coroutine" if inspect.iscoroutinefunction(function) else "function",
            "required": required,
            "parameters": described,
            "gives": self._union(hints["return"], f"{name}()", owner),
        }

    def _hints(self, value):
        """Supply the names that a module may import only for the type checker."""
        return typing.get_type_hints(value, localns=self._public | {"np": np, "NDArray": NDArray})

    def _union(self, hint, where, owner):
        """Spell each type in a union. A private class is described under the name `where`."""
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            return sorted({name for each in arguments for name in self._union(each, where, owner)})
        if origin is typing.Literal:
            return sorted(map(repr, arguments))
        if origin and origin.__name__.lower() == "ndarray":
            return ["ndarray"]
        if origin:
            inner = (" | ".join(self._union(each, where, owner)) for each in arguments)
            return [f"{origin.__name__}[{', '.join(inner)}]"]
        hint = owner if hint is typing.Self else hint
        if names := [name for name, value in self._public.items() if value is hint]:
            return names[:1]
        if getattr(hint, "__module__", "").startswith("laneway"):
            if hint is not owner:
                self._add_class(where, hint)
            return ["private"]
        return ["None" if hint is types.NoneType else getattr(hint, "__name__", repr(hint))]


def _fields(cls):
    """Map each field of a record to an entry for its default, which is empty if it has none."""
    if dataclasses.is_dataclass(cls):
        fields, missing = dataclasses.fields(cls), dataclasses.MISSING
    elif issubclass(cls, msgspec.Struct):
        fields, missing = msgspec.structs.fields(cls), msgspec.NODEFAULT
    else:
        return {}
    defaults = {
        field.name: field.default if field.default_factory is missing else field.default_factory()
        for field in fields
    }
    return {
        name: {} if value is missing else {"default": _spell(value)}
        for name, value in defaults.items()
    }


def _place(parameters, name):
    positional = [key for key, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    return {"position": positional.index(name)} if name in positional else {}


def _spell(default):
    """An empty record is spelt without its fields, since it may gain some."""
    is_empty_record = _fields(type(default)) and default == type(default)()
    return f"{type(default).__name__}()" if is_empty_record else repr(default)
