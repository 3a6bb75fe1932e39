"""Tokens, as they travel in a call's metadata. No message here or elsewhere may show one."""

import argparse
import re
import sys
from itertools import pairwise
from typing import NoReturn

METADATA_KEY = "authorization"
TOKEN_RULE = "1 to 1024 ASCII letters, digits and punctuation marks, with no spaces"


def is_token(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"[!-~]{1,1024}", text))


def encode_token(token: str) -> tuple[str, str]:
    return METADATA_KEY, f"Bearer {token}"


def decode_token(value: str) -> str | None:
    scheme, _, token = value.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


class DiscreetParser(argparse.ArgumentParser):
    """argparse quotes the words that it refuses, and a misplaced --token is among them."""

    def error(self, message: str) -> NoReturn:
        words = [part for word in sys.argv for part in word.split("=", word.startswith("--"))]
        for flag, value in pairwise(words):
            if flag == "--token" and value:
                message = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", "***", message)
        super().error(message)
