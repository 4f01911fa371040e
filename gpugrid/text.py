"""Text files as editors, spreadsheets and PowerShell save them."""

import io
import json


def decode_text(raw: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, without its byte-order mark and with Unix line ends."""
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors).read()
