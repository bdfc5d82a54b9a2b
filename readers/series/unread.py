"""The files of a folder that are neither recordings nor belong to one. None is passed over in silence."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from samestep.readers.series.formats.companions import header_of
from samestep.utils.text.phrases import counted

OTHER_FORMATS = {
    **{".mat": "MATLAB", ".h5": "HDF5", ".hdf5": "HDF5", ".nwb": "NWB", ".nc": "NetCDF", ".xdf": "XDF"},
    **{".pt": "PyTorch", ".pkl": "pickle", ".pickle": "pickle", ".arff": "ARFF", ".tsf": "Monash TSF"},
    **{".hea": "WFDB", ".cnt": "Neuroscan", ".mff": "EGI", ".snirf": "SNIRF", ".tdms": "TDMS", ".c3d": "C3D"},
    **{".wav": "WAV", ".flac": "FLAC", ".mp3": "MP3", ".zip": "ZIP", ".tar": "tar", ".feather": "Feather"},
    **{".xls": "Excel 97", ".ods": "OpenDocument"},
}
# What BIDS keeps beside recordings.
SIDECAR = re.compile(r"\.json$|_(events|channels|electrodes|scans|sessions)\.tsv$|^participants\.tsv$")


def unread_files(files: Sequence[Path], read: Collection[Path]) -> dict[str, list[Path]]:
    """By suffix. A recording that comes again in another format, as in the UCR archive, is not missed."""
    stems, found = {file.with_suffix("") for file in read}, defaultdict(list)
    for file in files:
        is_sidecar = SIDECAR.search(file.name) and (file.suffix != ".json" or "sub-" in file.name)
        if not (file.with_suffix("") in stems or header_of(file) != file or is_sidecar):
            found[file.suffix.lower()].append(file)
    return found


def describe_unread(suffix: str, files: Sequence[Path]) -> str:
    kind = f"{OTHER_FORMATS[suffix]} ({suffix})" if suffix in OTHER_FORMATS else suffix or "other"
    return f"{counted(len(files), f'{kind} file')} ({'such as ' * (len(files) > 1)}{files[0]})"
