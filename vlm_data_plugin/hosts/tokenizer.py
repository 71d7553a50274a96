"""Declares the tokenizer methods that the reports need."""

from typing import Protocol


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that is needed to show tokens and to tell special tokens from text."""

    @property
    def all_special_ids(self) -> list[int]: ...

    def get_added_vocab(self) -> dict[str, int]:
        """Returns the id of each added token, such as the tokens that mark media."""

    def decode(self, tokens: list[int], /) -> str:
        """Returns the text of these token ids, none of which may be negative."""
