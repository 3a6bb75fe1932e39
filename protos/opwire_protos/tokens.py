"""Tokens, as they travel in a call's metadata. No message here or elsewhere may show one."""

import re

METADATA_KEY = "authorization"
TOKEN_RULE = "1 to 1024 ASCII letters, digits and punctuation marks, with no spaces"


def is_token(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"[!-~]{1,1024}", text))


def encode_token(token: str) -> tuple[str, str]:
    return METADATA_KEY, f"Bearer {token}"


def decode_token(value: str) -> str | None:
    scheme, _, token = value.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None
