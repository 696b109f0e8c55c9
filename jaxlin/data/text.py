"""Opening a text file, which may be compressed, and reading it in blocks of bounded size."""

import bz2
import contextlib
import gzip
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import TextIO

from jaxlin.errors import InputError, wrap_read_errors

OPENERS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BLOCK_CHARACTERS = 2**20
MAX_LINE_CHARACTERS = 2**25
MAX_QUOTED_LINES = 10_000  # A quote that is open for more lines is treated as unmatched.
ENCODING_HELP = "give its --encoding, such as cp1252 (Windows, Western), cp1251 or utf-16"


def create_encoding_error(path: PurePath, encoding: str | None) -> InputError:
    return InputError(f"{path} is not {encoding or 'UTF-8'} text: if it is text, {ENCODING_HELP}")


def get_format_suffix(path: PurePath) -> str:
    """Returns the lower-case suffix before any compression suffix, such as ".csv" for "data.CSV.gz"."""
    if path.suffix.lower() in OPENERS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None, skip_line_count: int = 0) -> Iterator[TextIO]:
    """Opens `path`, skips `skip_line_count` lines, and converts read and decoding errors to InputError."""
    opener = OPENERS.get(path.suffix.lower(), open)
    with wrap_read_errors(path, "text"):
        try:
            with opener(path, "rt", encoding=encoding or "utf-8-sig") as file:
                for _ in range(skip_line_count):
                    read_line(file)
                yield file
        except UnicodeError:
            raise create_encoding_error(path, encoding) from None


def read_line(file: TextIO) -> str:
    line = file.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(f"the file has a line past the limit of {MAX_LINE_CHARACTERS:,} characters")
    return line


def iter_blocks(file: TextIO, character_count: int = BLOCK_CHARACTERS, has_quotes: bool = False) -> Iterator[str]:
    """Yields blocks of `character_count` characters, each extended to the end of a line.

    If `has_quotes` is set, a block is extended further until its double quotes are balanced.
    """
    while block := file.read(character_count) + read_line(file):
        segments = [block]
        is_quote_open = has_quotes and '"' in block and block.count('"') % 2 == 1
        while is_quote_open and len(segments) < MAX_QUOTED_LINES and segments[-1]:
            segments.append(read_line(file))
            is_quote_open = segments[-1].count('"') % 2 == 0
        yield "".join(segments)


def collapse_whitespace(text: str) -> str:
    """Replaces each run of whitespace within a line by one space, and strips each line."""
    if not any(pattern in f"\n{text}\n" for pattern in ("  ", "\t", " \n", "\n ")):
        return text
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def read_first_lines(path: Path, encoding: str | None) -> list[str]:
    """Returns up to 200 lines. It stops after 2**20 characters, or within the first 13 lines MAX_LINE_CHARACTERS."""
    lines: list[str] = []
    character_count = 0
    with open_text(path, encoding) as file:
        while len(lines) < 200:
            max_characters = 2**20 if len(lines) > 12 else MAX_LINE_CHARACTERS
            if character_count >= max_characters or not (line := read_line(file)):
                break
            lines.append(line)
            character_count += len(line)
    return lines
