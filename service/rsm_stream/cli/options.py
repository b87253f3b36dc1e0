"""Derives command options from settings structs. Precedence: flag, then RSM_* variable, then rsm.toml."""

import functools
import re
import sys
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
lazy import difflib
lazy import tomllib

import click
import msgspec
from msgspec import Struct, inspect

from rsm_stream import settings
from rsm_stream.errors import RsmError
from rsm_stream.models import registry
from rsm_stream.settings import ConnectionSettings, GraphSettings, ServiceSettings, Source

Command = Callable[..., None]

SETTINGS_TYPES: tuple[type[Struct], ...] = (ConnectionSettings, ServiceSettings, GraphSettings)
_DEFAULT_CONFIG_PATH = Path("rsm.toml")
_SOURCES_CONTEXT_KEY = "rsm.sources"
_CLICK_TYPES: dict[type, type] = {inspect.IntType: int, inspect.FloatType: float}
_RULE_TYPES: dict[str, Any] = {"edge": settings.EdgeRule, "node": settings.NodeRule, "label": settings.LabelRule}
_TOPIC_NAME_RULE = "topic's name is up to 249 letters, digits, dots, dashes and underscores"


def parse_source_tables(value: Any, path: Path) -> list[Source]:
    """Parse `value`, the `source` entry of the file at `path`. Each source is a table or a topic name."""
    sources = []
    for number, table in enumerate(_to_list(value), 1):
        fields = _normalise_keys(table) if isinstance(table, dict) else {"topic": table}
        fields |= {kind: list(map(_normalise_keys, _to_list(fields[kind]))) for kind in _RULE_TYPES if kind in fields}
        try:
            sources.append(msgspec.convert(fields, Source))
        except msgspec.ValidationError as error:
            raise RsmError(f"{path}, source {fields.get('topic', number)}: {_format_source_error(error)}") from None
    return sources


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _normalise_keys(table: Any) -> Any:
    return {key.lower().replace("-", "_"): value for key, value in table.items()} if isinstance(table, dict) else table


def _format_source_error(error: msgspec.ValidationError) -> str:
    text = str(error).replace("`$.", "`") + "."
    if "regex" in text:
        return f"a {_TOPIC_NAME_RULE}."
    if not (unknown := re.search(r"unknown field `(.*?)`(?: - at `(\w+))?", text)):
        return text
    names = _RULE_TYPES.get(unknown[2], Source).__struct_fields__
    valid_names = f" It takes {', '.join(names)}; other settings go above the first [[source]]."
    return text + (_suggest_name(unknown[1], names) or valid_names)


def _suggest_name(name: str, valid_names: Collection[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, valid_names, 1))


class _CommaSeparated:
    """Splits the value of an environment variable at commas."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [part.strip() for part in rv.split(",") if part.strip()]


class _RepeatedString(_CommaSeparated, click.types.StringParamType):
    pass


class _NameNumberPair(_CommaSeparated, click.ParamType[tuple[str, float]]):
    """One NAME=NUMBER entry of a mapping."""

    name = "name=number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, float]:
        name, _, number = value.rpartition("=")
        if not name:
            self.fail(f"{value!r} is not NAME=NUMBER.", param, ctx)
        return name, click.FLOAT.convert(number, param, ctx)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_settings_options(
    parameter: str, settings_type: type[Struct], excluded_fields: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag for each field of `settings_type`.

    Args:
        parameter: The keyword under which the command receives the validated struct.
        settings_type: The struct type.
        excluded_fields: Fields that get no flag and keep their defaults.
    """
    fields = [field for field in get_struct_fields(settings_type) if field.name not in excluded_fields]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_command(**arguments: Any) -> None:
            values = {field.name: arguments.pop(field.name) for field in fields}
            values |= {field.name: dict(values[field.name]) for field in fields if field.default_factory is dict}
            if "source" in values and settings_type is ServiceSettings:
                sources = (find_sources(topic) or [topic] for topic in values["source"])
                values["source"] = tuple(chain.from_iterable(sources))
            command(**arguments, **{parameter: _validate_settings(values, settings_type)})

        for field in reversed(fields):
            _create_option(field, has_envvar=settings_type in SETTINGS_TYPES)(invoke_command)
        return invoke_command

    return decorate


def get_struct_fields(struct_type: type[Struct]) -> tuple[inspect.Field, ...]:
    info = inspect.type_info(struct_type)
    assert isinstance(info, inspect.StructType)
    return info.fields


def get_field_description(field: inspect.Field) -> str:
    assert isinstance(field.type, inspect.Metadata)
    return str((field.type.extra_json_schema or {})["description"])


def _create_option(field: inspect.Field, has_envvar: bool) -> Callable[[Command], Command]:
    assert isinstance(field.type, inspect.Metadata)
    value_type, flag = _unwrap_optional(field.type.type), format_flag(field.name)
    default = _get_default(field)
    options: dict[str, Any] = {"default": default, "help": get_field_description(field), "show_default": bool(default)}
    if isinstance(value_type, inspect.BoolType):
        flag = f"{flag}/--no-{flag[2:]}"
    elif field.name == "model":
        options["type"] = click.Choice(registry.get_streaming_model_names(), case_sensitive=False)
    elif isinstance(value_type, inspect.LiteralType):
        options["type"] = click.Choice(value_type.values, case_sensitive=False)
    elif isinstance(value_type, inspect.VarTupleType | inspect.DictType):
        options["type"] = _NameNumberPair() if isinstance(value_type, inspect.DictType) else _RepeatedString()
        options |= {"multiple": True, "help": options["help"] + " Repeat it for more."}
    else:
        options["type"] = _CLICK_TYPES.get(type(value_type), str)
    return click.option(flag, field.name, envvar=f"RSM_{field.name.upper()}" if has_envvar else None, **options)


def _get_default(field: inspect.Field) -> object:
    return () if field.default_factory is dict else field.default


def _unwrap_optional(field_type: inspect.Type) -> inspect.Type:
    """Return the non-null member of a union, preferring `str`."""
    if isinstance(field_type, inspect.UnionType):
        members = [member for member in field_type.types if not isinstance(member, inspect.NoneType)]
        return next((member for member in members if isinstance(member, inspect.StrType)), members[0])
    return field_type


def _validate_settings(values: dict[str, Any], settings_type: type[Struct]) -> Struct:
    for name, value in values.items():
        try:
            msgspec.convert({name: value}, settings_type)
        except msgspec.ValidationError as error:
            message = str(error).partition(" - at ")[0]
            if name == "source":
                message = f"A {_TOPIC_NAME_RULE}"
            if name == "graph":
                message = "A name is up to 200 letters, digits, dots, dashes and underscores, from a letter or digit"
            raise click.BadParameter(f"{message}.", param_hint=format_flag(name)) from None
    return msgspec.convert({name: _deduplicate(value) for name, value in values.items()}, settings_type)


def _deduplicate(value: object) -> object:
    if not isinstance(value, tuple):
        return value
    return tuple(item for index, item in enumerate(value) if item not in value[:index])


def find_sources(topic: str | None = None) -> list[Source]:
    """Return the config file's sources for `topic`, or all of them if it is None."""
    sources = click.get_current_context().meta.get(_SOURCES_CONTEXT_KEY, ())
    return [source for source in sources if topic in (None, source.topic)]


def allow_local_decoder_imports() -> None:
    """Append the working directory to `sys.path`: last, so that a local file cannot shadow a library."""
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)


def _load_config_file(context: click.Context, _parameter: click.Parameter, path: Path | None) -> None:
    if path is None and not _DEFAULT_CONFIG_PATH.exists():
        return
    path = path or _DEFAULT_CONFIG_PATH
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RsmError(f"cannot read {path}: {error}") from None
    defaults = {field.name: _get_default(field) for kind in SETTINGS_TYPES for field in get_struct_fields(kind)}
    context.default_map = {}
    for key, value in values.items():
        if (name := key.lower().replace("-", "_")) not in defaults:
            raise RsmError(f"{path} sets {key}, which is not a setting.{_suggest_name(name, defaults)}")
        if name == "source":
            context.meta[_SOURCES_CONTEXT_KEY] = sources = parse_source_tables(value, path)
            value = [source.topic for source in sources]
        if isinstance(value, dict) and name == "thresholds":
            value = [f"{label}={probability}" for label, probability in value.items()]
        if isinstance(value, dict) or (isinstance(value, list) and not isinstance(defaults[name], tuple)):
            raise RsmError(f"{path} sets {key} to a table or list, and it takes one value.")
        texts = list(map(_to_argument_text, _to_list(value)))
        context.default_map[name] = texts if isinstance(defaults[name], tuple) else texts[0]


def _to_argument_text(value: object) -> str:
    """click validates only strings: on other types it raises TypeError, or truncates 2.5 to 2."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


add_config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="RSM_CONFIG",
    is_eager=True,
    expose_value=False,
    callback=_load_config_file,
    help=f"The settings file.  [default: {_DEFAULT_CONFIG_PATH}, if there is one]",
)
