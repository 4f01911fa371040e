"""Files that are not raw samples and that we do not read, named with a way to convert them."""

import os
import re
from typing import NamedTuple

from gpugrid.readers.containers import compressed_container

HEAD_BYTES = 512

_SAVE = "then pass the array, or save it with numpy.save"
_FFMPEG = "convert it with: ffmpeg -i FILE out.wav"


class ForeignFormat(NamedTuple):
    """A format, known by how its files start and by their usual extensions."""

    name: str
    fix: str
    start: bytes  # a regular expression; empty if the format has no signature
    extensions: str


_FORMATS = [
    ForeignFormat(*row)
    for row in [
        ("a MATLAB MAT file", f"load it with h5py, {_SAVE}", rb"MATLAB 7\.3 MAT", "mat"),
        ("a MATLAB MAT file", f"load it with scipy.io.loadmat, {_SAVE}", rb"MATLAB 5\.0", "mat"),
        ("a MATLAB MAT file", f"load it with scipy.io.loadmat, {_SAVE}", b"", "mat"),
        ("an HDF5 file", f"open a dataset with h5py, {_SAVE}", rb"\x89HDF\r\n", "h5 hdf5 hdf nc"),
        ("an HDF5 file", f"open a dataset with h5py, {_SAVE}", b"", "h5 hdf5"),
        ("a NetCDF file", f"load it with xarray, {_SAVE}", rb"CDF[\x01\x02\x05]", "nc cdf"),
        ("a FITS file", f"load it with astropy.io.fits, {_SAVE}", rb"SIMPLE  =", "fits fit fts"),
        ("a Parquet file", f"load it with pandas.read_parquet, {_SAVE}", rb"PAR1", "parquet"),
        ("a TDMS file", f"load it with nptdms, {_SAVE}", rb"TDSm", "tdms"),
        ("a miniSEED file", f"load it with obspy.read, {_SAVE}", rb"\d{6}[DRQM] ", "mseed ms"),
        ("a seismogram", f"load it with obspy.read, {_SAVE}", b"", "mseed sac segy sgy"),
        ("a NumPy .npz archive", f"take one array with numpy.load, {_SAVE}", b"", "npz"),
        ("an Excel workbook", f"load it with pandas.read_excel, {_SAVE}", b"", "xlsx xls"),
        ("a pickle", f"load it yourself, {_SAVE}", b"", "pkl pickle pt pth"),
        ("an SDRangel recording", "record it as WAV or SigMF", b"", "sdriq"),
        ("a SatDump ZIQ recording", "convert it to cs16 with SatDump", b"", "ziq"),
        ("an MP3 file", _FFMPEG, rb"ID3[\x02-\x04]\0|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", "mp3"),
        ("an Ogg file", _FFMPEG, rb"OggS\0", "ogg oga opus"),
        ("an MP4 file", _FFMPEG, rb"(?s)....ftyp", "m4a mp4 mov"),
        ("an AIFF file", _FFMPEG, rb"(?s)FORM....AIF[FC]", "aiff aif aifc"),
        ("a Sun AU file", _FFMPEG, rb"\.snd\0", "au snd"),
        ("a CAF file", _FFMPEG, rb"caff\0\x01", "caf"),
        ("a Wave64 file", _FFMPEG, rb"riff\x2e\x91\xcf\x11", "w64 wav"),
        (
            "text, such as CSV",
            f"load it with numpy.loadtxt or pandas.read_csv, {_SAVE}",
            # UTF-16, or no control characters and a number that ends a field.
            rb"\xff\xfe(?:[\t-~]\0){4}|(?=[^\0-\x08\x0e-\x1f\x7f]*\Z)(?s:.*)\d\"?[,;\s]",
            "csv tsv txt json",
        ),
        ("text, such as CSV", f"load it with numpy.loadtxt, {_SAVE}", b"", "csv tsv"),
    ]
]


def identify(path: str, head: bytes) -> tuple[str, str, bool] | None:
    """What the file is, how to convert it, and whether both its name and its content say so."""
    extension = os.path.splitext(path)[1][1:].lower()
    named = [each for each in _FORMATS if extension in each.extensions.split()]
    begun = [each for each in _FORMATS if each.start and re.match(each.start, head)]
    if both := [each for each in begun if each in named]:
        return both[0].name, both[0].fix, True
    if unsigned := [each for each in named if not each.start]:
        return unsigned[0].name, unsigned[0].fix, False
    if container := compressed_container(head):
        return *container, False
    # An MP3 frame starts with a mere two bytes, which raw samples often hold.
    likely = [each for each in begun if each.name != "an MP3 file"]
    return (likely[0].name, likely[0].fix, False) if likely else None
