"""Reads TOML files into validated settings, with one-line errors."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from fedserve.errors import ConfigError, unknown_choice

MAX_TOML_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise ConfigError(f"{path} is larger than the limit of 1 MiB for a settings file")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error


class StrictModel(BaseModel):
    """A group of settings in which a misspelt key is an error that lists the valid ones."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                if key not in keys:
                    raise unknown_choice("key", key, keys)
        return given

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise ConfigError(f"needs a number, not {str(given).lower()}")
        return value

    @classmethod
    def parse(cls, given: Any, source: object = "") -> Self:
        """Raises `ConfigError` with the first fault, prefixed by `source` and the key."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] not in ("value_error", "missing"):
                message = f"{message[0].lower()}{message[1:]}, not {fault['input']!r}"
            key = ".".join(part for part in fault["loc"] if isinstance(part, str))
            raise ConfigError(": ".join(filter(None, [str(source), key, message]))) from None
