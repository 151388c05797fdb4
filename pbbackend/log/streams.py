"""What a stub's streams share with those of a program under `pbbackend exec`."""

from pbbackend.log.startup.text import Diversion, Lines, message_of, warning_message

__all__ = ["Diversion", "Lines", "message_of", "warning_message"]
