"""A server's address, token and limits. This imports no NumPy, so that `--help` is quick."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from .errors import ServerError

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8642
MIN_TOKEN_LENGTH, MAX_TOKEN_LENGTH = 16, 1024
HELP = {
    "host": "The address to listen on. Any but loopback needs --token-file.",
    "port": "The TCP port. 0 selects a free one.",
    "token_file": "A file with a secret that every client must have too.",
    "max_megabytes": "The size limit of a request and of a reply.",
    "timeout": "Seconds for a message to arrive or leave, once it has begun.",
}


@dataclass(frozen=True)
class Settings:
    """Validated on construction, so that an invalid setting is reported before the model loads."""

    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    token_file: Path | None = None
    max_megabytes: float = 16
    timeout: float = 10
    max_clients: int = 256

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ServerError(f"--port must be 0 to 65535, not {self.port}.")
        if not 0 < self.max_megabytes < 4096:
            raise ServerError(f"--max-megabytes must be above 0 and below 4096, not {self.max_megabytes:g}.")
        if not 0 < self.timeout <= 86400:
            raise ServerError(f"--timeout must be above 0 and at most 86400 seconds, not {self.timeout:g}.")
        if self.token_file:
            self.load_token()
        elif not ip_address(self.resolve_endpoint()[1][0]).is_loopback:
            raise ServerError(
                f"Other machines could reach '{self.host}', so it needs a token. "
                "Create one with `openssl rand -hex 16 > token`, and add --token-file token."
            )

    def load_token(self) -> str | None:
        return read_token(self.token_file) if self.token_file else None

    def resolve_endpoint(self) -> tuple[socket.AddressFamily, Any]:
        try:
            candidates = socket.getaddrinfo(
                self.host or None, self.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )
        except (OSError, UnicodeError):
            raise ServerError(
                f"--host '{self.host}' is not a valid address. Give one such as {DEFAULT_HOST}."
            ) from None
        family, *_, address = min(candidates)  # IPv4 first
        return family, address


def read_token(path: Path | str) -> str:
    remedy = f"Create one with: openssl rand -hex 16 > {path}"
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            token = file.read(2 * MAX_TOKEN_LENGTH).strip()
    except OSError as error:
        raise ServerError(f"Cannot read the token file {path}: {error.strerror}. {remedy}") from None
    except UnicodeError:
        raise ServerError(f"The token file {path} is not UTF-8 text. {remedy}") from None
    if not (MIN_TOKEN_LENGTH <= len(token) <= MAX_TOKEN_LENGTH and token.isprintable()):
        raise ServerError(f"{path} must hold one line of {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} characters. {remedy}")
    return token
