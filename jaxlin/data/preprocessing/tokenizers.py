"""Tokenizers. A model file stores its tokenizer by name, so the output of an existing tokenizer must never change."""

import functools
import re
import unicodedata
from collections.abc import Callable

import regex

# Scripts that are written without spaces: Chinese and Japanese, and by their line breaks Thai, Lao, Khmer and Burmese.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Line_Break=Complex_Context}]"
_SYMBOL = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Currency_Symbol}]"
_WORD = rf"[\w--{_UNSPACED}]+"
_TOKEN = regex.compile(rf"{_WORD}(?:'{_WORD})*|(?={_UNSPACED}|{_SYMBOL})\X", regex.VERSION1)
# Joiners, variation selectors and soft hyphens. A zero-width space separates words.
_IGNORABLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]", regex.VERSION1)
_SEVERAL_WORDS = regex.compile(rf"\p{{L}}\S*\s+\S|{_UNSPACED}{{4}}")
_normalize = functools.partial(unicodedata.normalize, "NFKC")


def tokenize_unicode(text: str) -> list[str]:
    """Returns the words of a normalized, case-folded text.

    A word is a run of Unicode word characters, which include combining marks, with any apostrophes inside it. Each
    emoji and currency sign is a token, and so is each character of a script without spaces, whose pairs are then its
    character bigrams.

    References:
      Unicode Technical Standard 18, annex C (word characters); Unicode Standard Annex 15 (NFKC).
    """
    if text.isascii():
        return _TOKEN.findall(text.lower())
    return _TOKEN.findall(_normalize(_normalize(_IGNORABLE.sub("", text)).casefold()).replace("\u2019", "'"))


def tokenize_as_scikit_learn(text: str) -> list[str]:
    """Returns the lower-case runs of two or more word characters, for models of format version 2."""
    return re.findall(r"\b\w\w+\b", text.lower())


TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "unicode": tokenize_unicode,
    "scikit-learn": tokenize_as_scikit_learn,
}
DEFAULT_TOKENIZER = "unicode"


def has_several_words(text: str) -> bool:
    return bool(_SEVERAL_WORDS.search(text[:200]))
