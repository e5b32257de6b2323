"""The options that several commands share."""

import click


class Size(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A count of bytes, spelled as in the settings. With `signed`, it may be negative."""

    name = "size"

    def __init__(self, least: int = 0, signed: bool = False) -> None:
        self._least, self._signed = least, signed

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        from warmfs._settings import parse_size
        from warmfs._stats import format_size

        text = str(value)
        negative = self._signed and text.startswith("-")
        try:
            size = parse_size(text[negative:])
        except ValueError as error:
            self.fail(f"{text!r}: {error}", param, ctx)
        if size < self._least:
            self.fail(f"{text!r}: expected at least {format_size(self._least)}", param, ctx)
        return -size if negative else size
