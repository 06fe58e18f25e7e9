"""`Record`: a few named values."""

from __future__ import annotations

from typing import Any, Self


class Record(dict[str, Any]):
    """Keyword arguments that read as attributes and unpack with `**`.

    >>> C.variables.Record(dim=3).updated_with(name="x").dim
    3
    """

    def __init__(self, **args_dict: Any) -> None:
        super().__init__(args_dict)
        # A member may be called `values` or `items`, and must then win over the method.
        self.__dict__.update(args_dict)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"record has no attribute '{name}'; it has {', '.join(self) or 'none'}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a record is immutable; updated_with makes a changed copy")

    def updated_with(self, **kwargs: Any) -> Self:
        """A copy with these members added or replaced."""
        return type(self)(**{**self.__dict__, **kwargs})
