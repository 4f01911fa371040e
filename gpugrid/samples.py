"""How samples are stored."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SampleFormat:
    """One channel's sample. Its value is ``(stored - zero) / full_scale``."""

    kind: Literal["float", "int", "uint", "ulaw", "alaw"]
    width: int  # bytes of I or Q alone: 2, 4 or 8 for floats, 1 to 8 for integers
    is_complex: bool = False
    big_endian: bool = False
    wav_zero: bool = False  # unsigned: silence is 128, as in 8-bit WAV, and not 127.5
    low_bits: int | None = None  # signed: only so many bits at the low end hold the value
    is_scaled: bool = True  # false for integers that are plain numbers

    @property
    def bits(self) -> int:
        return self.low_bits or 8 * self.width

    @property
    def sample_bytes(self) -> int:
        return self.width * (2 if self.is_complex else 1)

    @property
    def is_double(self) -> bool:
        return self.width == 8 if self.kind == "float" else self.bits > 24 and not self.is_scaled

    @property
    def zero(self) -> float:
        return self.full_scale if self.kind == "uint" and self.is_scaled else 0.0

    @property
    def full_scale(self) -> float:
        if self.kind == "float" or not self.is_scaled:
            return 1.0
        if self.kind in ("ulaw", "alaw"):
            return 32768.0  # both expand to 16 bits
        half = 2.0 ** (self.bits - 1)
        return half - 0.5 if self.kind == "uint" and not self.wav_zero else half
