"""Calls on D-Bus, with a time limit."""

from typing import Any

from jeepney import DBusAddress, MessageFlag, new_method_call
from jeepney.wrappers import unwrap_msg

TIMEOUT_S = 3.0
# The errors that mean "no such service here", as opposed to one that is broken.
ABSENT = tuple(
    f"org.freedesktop.DBus.Error.{name}"
    for name in (
        "ServiceUnknown",
        "NameHasNoOwner",
        "UnknownMethod",
        "UnknownObject",
        "UnknownInterface",
    )
)


def call(bus: Any, target: DBusAddress, method: str, signature: str = "", *args: object) -> Any:
    """The first value of the reply. Raises DBusErrorResponse or TimeoutError."""
    request = new_method_call(target, method, signature or None, args)
    request.header.flags |= MessageFlag.no_auto_start
    body = unwrap_msg(bus.send_and_get_reply(request, timeout=TIMEOUT_S))
    return body[0] if body else None
