"""What the reports ask of the host's tokenizer."""

from typing import Protocol


class Tokenizer(Protocol):
    """The little of a transformers tokenizer that it takes to show tokens, and to tell special ones from text."""

    @property
    def all_special_ids(self) -> list[int]: ...

    def get_added_vocab(self) -> dict[str, int]:
        """The ids of added tokens, such as those that stand for media."""

    def decode(self, tokens: list[int], /) -> str:
        """It takes no negative ids."""
