"""Replaces functions of other libraries, through tables that declare every replacement.

Each function that the plugin replaces is a row of a `PatchTable`, and is replaced only through that row. Each host has
a table in its `patches.py`, and `vlm-stream doctor --patches` lists all the tables.

LLaMA-Factory's argument parser loads this module in every run, so this module must not import anything heavy.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError

Wrapper = Callable[..., Any]  # is called in place of a function, and gets the original as its first argument


class Patch(NamedTuple):
    """One row of a `PatchTable`, which describes an attribute of another library that the plugin replaces.

    Attributes:
        owner: Where the attribute is, as `module` or `module:Class`. If a single object is patched, this is a class
            that has the attribute.
        attribute: The name of the attribute.
        why: The reason for the patch, which `vlm-stream doctor --patches` prints.
        versions: The versions of the table's library that need the patch, such as ">=0.9.5". Empty means all.
        is_optional: Whether the library may lack the attribute. If not, a version that lacks it is refused.
    """

    owner: str
    attribute: str
    why: str
    versions: str = ""
    is_optional: bool = False


class PatchTable(Enum):
    """The patches for one library. Each member of a subclass is a `Patch`, and the subclass implements `library`.

    `wrap`, `wrapped` and `replaced` patch the row's owner, or the object that is passed as `on`. They do nothing if the
    row does not apply to the installed version. They raise StreamError if the attribute is missing, unless the row is
    optional.
    """

    _value_: Patch

    @classmethod
    def library(cls) -> str:
        """Returns the name of the patched library, as pip spells it."""
        raise NotImplementedError

    @classmethod
    def title(cls) -> str:
        """Returns the name of what the table patches, which may be one part of the library."""
        return cls.library()

    @classmethod
    def needs(cls) -> tuple[str, ...]:
        """Returns the optional packages without which the patched modules cannot be imported."""
        return ()

    def wrap(self, wrapper: Wrapper, on: Any = None) -> None:
        """Replaces the function permanently with `wrapper`, which gets the original as its first argument."""
        owner = self._owner_to_patch(on)
        if owner is not None:
            setattr(owner, self.value.attribute, _calling(wrapper, getattr(owner, self.value.attribute)))

    def wrapped(self, wrapper: Wrapper, on: Any = None) -> AbstractContextManager[None]:
        """Returns a context manager that does the same as `wrap`, and restores the function on exit."""
        owner = self._owner_to_patch(on)
        if owner is None:
            return nullcontext()
        return assigned(owner, self.value.attribute, _calling(wrapper, getattr(owner, self.value.attribute)))

    def replaced(self, value: object, on: Any = None) -> AbstractContextManager[None]:
        """Returns a context manager that sets the attribute to `value`, and restores the original on exit."""
        owner = self._owner_to_patch(on)
        return nullcontext() if owner is None else assigned(owner, self.value.attribute, value)

    def require(self) -> None:
        """Raises StreamError if the library lacks the attribute. Nothing is patched.

        This is for a method that a subclass overrides. If the library dropped the method, the override would never be
        called, and nothing else would reveal that.
        """
        self._owner_to_patch(None)

    @functools.cached_property
    def owner(self) -> Any:
        """The module or class that has the attribute, imported on first use, or None if it does not exist."""
        try:
            return pkgutil.resolve_name(self.value.owner)
        except (ModuleNotFoundError, AttributeError):
            return None

    @functools.cached_property
    def is_for_this_version(self) -> bool:
        """Whether the patch applies to the installed version of the library."""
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
        """Returns the object to patch, or None if the patch is not needed. Raises StreamError if the code has moved."""
        if not self.is_for_this_version:
            return None
        owner = self.owner if on is None else on
        if owner is not None and hasattr(owner, self.value.attribute):
            return owner
        if self.value.is_optional:
            return None
        raise _unsupported(self.library(), f"it has no {self}")


def require(library: str, owner: Any, *names: str) -> None:
    """Raises StreamError unless `owner` has all the attributes in `names`. `library` is named in the message.

    This is for code that the plugin calls but does not patch. A version in which that code has moved is refused.
    """
    missing = [name for name in names if not hasattr(owner, name)]
    if missing:
        place = getattr(owner, "__name__", type(owner).__name__)
        raise _unsupported(library, f"{place} has no {', '.join(missing)}")


@contextmanager
def assigned(owner: Any, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of `owner` for the duration of a `with` block.

    An attribute that was inherited is deleted afterwards, and so is inherited again. That keeps copies of `owner`
    valid.
    """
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
