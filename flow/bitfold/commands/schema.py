"""`bitfold schema`."""


def schema() -> None:
    """Print the JSON Schema of a build config."""
    from bitfold.builder.config_schema import format_schema

    print(format_schema(), end="")
