"""How we step into other libraries' code.

Every function of theirs that we replace is a row of a table, and is replaced only through that row. Each host has a
table in its `patches.py`, and `vlm-stream doctor --patches` lists them all.

LLaMA-Factory's argument parser loads this in every run, so it imports nothing heavy.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError

Wrapper = Callable[..., Any]  # is called in place of a function, with that function as its first argument


class Patch(NamedTuple):
    """A row of a table."""

    owner: str  # as `module` or `module:Class`. Where one object is patched, a class that shows the attribute
    attribute: str
    why: str
    versions: str = ""  # of the table's library, such as ">=0.9.5"; empty for all
    is_optional: bool = False  # if not, a library that lacks the attribute is refused


class PatchTable(Enum):
    """A subclass has a `Patch` for each member, and names its `library`.

    Each method patches the row's owner, or the object that it is given as `on`. It does nothing for a version that
    the row is not for, and raises StreamError if the library's code has moved.
    """

    _value_: Patch

    @classmethod
    def library(cls) -> str:
        """As pip names it."""
        raise NotImplementedError

    def wrap(self, wrapper: Wrapper, on: Any = None) -> None:
        """From now on."""
        owner = self._owner_to_patch(on)
        if owner is not None:
            setattr(owner, self.value.attribute, _calling(wrapper, getattr(owner, self.value.attribute)))

    def wrapped(self, wrapper: Wrapper, on: Any = None) -> AbstractContextManager[None]:
        """Inside a `with` block."""
        owner = self._owner_to_patch(on)
        if owner is None:
            return nullcontext()
        return assigned(owner, self.value.attribute, _calling(wrapper, getattr(owner, self.value.attribute)))

    def replaced(self, value: object, on: Any = None) -> AbstractContextManager[None]:
        """Inside a `with` block, and with no use for the original."""
        owner = self._owner_to_patch(on)
        return nullcontext() if owner is None else assigned(owner, self.value.attribute, value)

    def require(self) -> None:
        """For what a subclass overrides, which would otherwise never be called and never be missed."""
        self._owner_to_patch(None)

    @functools.cached_property
    def owner(self) -> Any:
        """Imported on first use. None if it is gone."""
        try:
            return pkgutil.resolve_name(self.value.owner)
        except (ModuleNotFoundError, AttributeError):
            return None

    @functools.cached_property
    def is_for_this_version(self) -> bool:
        if not self.value.versions:
            return True
        from importlib.metadata import version

        from packaging.specifiers import SpecifierSet
        from packaging.version import Version

        # An install from git, such as 0.9.5.dev0, counts as the release that it leads to.
        return Version(version(self.library())).base_version in SpecifierSet(self.value.versions)

    def __str__(self) -> str:
        return f"{self.value.owner.rpartition(':')[2]}.{self.value.attribute}"

    def _owner_to_patch(self, on: Any) -> Any:
        if not self.is_for_this_version:
            return None
        owner = self.owner if on is None else on
        if owner is not None and hasattr(owner, self.value.attribute):
            return owner
        if self.value.is_optional:
            return None
        raise _unsupported(self.library(), f"it has no {self}")


def require(library: str, owner: Any, *names: str) -> None:
    """For what we call and do not patch. A library whose code has moved is refused, rather than trusted."""
    missing = [name for name in names if not hasattr(owner, name)]
    if missing:
        place = getattr(owner, "__name__", type(owner).__name__)
        raise _unsupported(library, f"{place} has no {', '.join(missing)}")


@contextmanager
def assigned(owner: Any, name: str, value: object) -> Iterator[None]:
    """Changes a setting inside a `with` block. An inherited one is inherited again after it, so copies stay sound."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


def _calling(wrapper: Wrapper, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def _unsupported(library: str, change: str) -> StreamError:
    return StreamError(
        f"This version of {library} is not supported: {change}. "
        "Install a version that docs/hosts.md lists, or upgrade vlm-data-plugin."
    )
