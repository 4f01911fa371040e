"""FLAC files, decoded by libsndfile a range at a time."""

from typing import Any

from gpugrid.data.buffers import Bytes, Source, as_bytes
from gpugrid.data.files import FileSource
from gpugrid.errors import InputError, JobError
from gpugrid.readers.recording import Layout
from gpugrid.readers.streams import Cursor
from gpugrid.samples import SampleFormat

_REPAIR = "copy it again, or save what is left with: ffmpeg -i FILE out.wav"


def is_flac(path: str, cursor: Cursor) -> bool:
    is_tagged = path.lower().endswith(".flac") and cursor.starts_with(b"ID3")
    return is_tagged or cursor.starts_with(b"fLaC\0", b"fLaC\x80")


class FlacSource(Source):
    """A FLAC file's samples as interleaved integers of 16 or 32 bits."""

    def __init__(self, file: FileSource, as_numbers: bool) -> None:
        self._file = file
        try:
            with self._open() as sound:
                width = 2 if sound.subtype in ("PCM_S8", "PCM_16") else 4
                # libsndfile puts 8 or 24 bits at the top of those, where they are to scale.
                is_padded = sound.subtype in ("PCM_S8", "PCM_24")
                self._shift = 8 if as_numbers and is_padded else 0
                self.layout = Layout(
                    SampleFormat("int", width), sound.channels, float(sound.samplerate)
                )
                self.size = sound.frames * self.layout.stride_bytes
                self._decode(sound, sound.frames - 1, 1)
        except RuntimeError:
            raise InputError(f"the FLAC file is damaged or unfinished; {_REPAIR}") from None

    def attach(self) -> None:
        self._file.attach()

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def read_into(self, offset: int, out: Bytes) -> None:
        stride = self.layout.stride_bytes
        first, skip = divmod(offset, stride)
        if not out.size:
            return
        try:
            with self._open() as sound:  # anew, since a decoder serves one thread
                samples = self._decode(sound, first, -(-(skip + out.size) // stride))
        except RuntimeError:
            raise JobError(
                f"{self._file.name} is damaged after sample {first}; {_REPAIR}"
            ) from None
        finally:
            self._file.reopened()  # libsndfile went by the path, which must still be this file's
        out[:] = as_bytes(samples)[skip : skip + out.size]

    def _open(self) -> Any:
        try:
            import soundfile  # late: it loads a library that only FLAC needs
        except (ImportError, OSError) as error:
            raise InputError(
                f"FLAC needs soundfile and libsndfile ({error}); install them"
            ) from None
        return soundfile.SoundFile(self._file.path)

    def _decode(self, sound: Any, first: int, count: int) -> Any:
        sound.seek(first)
        samples = sound.read(count, f"int{8 * self.layout.format.width}")
        if len(samples) < count:
            raise RuntimeError("too few samples")
        return samples >> self._shift if self._shift else samples
