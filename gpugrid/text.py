"""Text as editors, spreadsheets and other systems write it."""

import io
import json


def decode_text(raw: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, without its byte-order mark and with Unix line ends."""
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors).read()


def encodable(text: str) -> str:
    """Escapes what UTF-8 cannot hold, as in the name of a file from another system."""
    return text.encode(errors="backslashreplace").decode()
