"""Hides the secrets of URLs in the command that the `swift` launcher prints.

The launcher never loads the register file, so a `.pth` file imports this module in every interpreter. A command that
does not name the register file is printed unchanged.
"""

from vlm_data_plugin.hosts.import_hook import after_import

TYPE_CHECKING = False  # avoids importing `typing` in every interpreter
if TYPE_CHECKING:
    from typing import Any

REGISTER_FILE = "vlm_stream_register.py"


def _print_command(*values: object, **options: "Any") -> None:
    if REGISTER_FILE in str(values):
        from vlm_data_plugin.log import hide_secrets

        values = tuple(hide_secrets(str(value)) for value in values)
    print(*values, **options)  # noqa: T201


after_import("swift.cli.main", lambda launcher: vars(launcher).update(print=_print_command))
