"""Compressed containers, told by their first bytes."""

import re

HEAD_BYTES = 16

_SIGNATURES = {
    rb"[EL]VF\t\r\n\xff\x00|EVF2\r\n\x81": ("an E01 image", "convert it with ewfexport"),
    rb"\x1f\x8b\x08[\x00-\x1f]": ("a gzip file", "unpack it with gunzip, or pipe it through zcat"),
    rb"PK\x03\x04": ("a zip archive", "unpack it with unzip"),
    rb"BZh[1-9]1AY&SY": ("a bzip2 file", "unpack it with bunzip2, or pipe it through bzcat"),
    rb"\xfd7zXZ\x00": ("an xz file", "unpack it with unxz, or pipe it through xzcat"),
    rb"\x28\xb5\x2f\xfd": ("a zstd file", "unpack it with unzstd, or pipe it through zstdcat"),
    rb"\x04\x22\x4d\x18": ("an LZ4 file", "unpack it with unlz4"),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", "unpack it with 7z"),
    rb"Rar!\x1a\x07": ("a RAR archive", "unpack it with unrar"),
    rb"fLaC[\x00\x80]": ("a FLAC file", "convert it to WAV with ffmpeg or sox"),
    rb"OggS\x00": ("an Ogg file", "convert it to WAV with ffmpeg or sox"),
    rb"ID3[\x02-\x04]\x00": ("an MP3 file", "convert it to WAV with ffmpeg or sox"),
}


def compressed_container(head: bytes) -> tuple[str, str] | None:
    """What an input that starts with `head` is and how to unpack it, if it is compressed."""
    return next((found for start, found in _SIGNATURES.items() if re.match(start, head)), None)
