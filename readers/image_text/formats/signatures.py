"""Tells which tool wrote an annotation file, from its first few thousand characters."""

import re
from pathlib import Path

from samestep.utils.text.decoding import ascii_head

LABELME, CVAT, LABEL_STUDIO, CREATE_ML = "LabelMe's JSON", "CVAT's XML", "Label Studio's JSON", "Create ML's JSON"
VOC, YOLO, COCO = "Pascal VOC's XML", "YOLO's labels", "COCO's JSON"
READ_BY_VLM = (COCO, YOLO, VOC, LABELME, CVAT, LABEL_STUDIO, CREATE_ML)
_NUMBER = r"-?\d+(?:\.\d*)?(?:e-?\d+)?"
# The first that matches wins.
_PATTERNS = {
    ".json": {
        LABELME: r'"shapes"\s*:\s*\[',
        LABEL_STUDIO: r'"result"\s*:\s*\[.*"(rectanglelabels|polygonlabels)"',
        CREATE_ML: r'^\s*\[.*"annotations"\s*:\s*\[.*"coordinates"\s*:\s*\{',
        "the JSON of VGG's Image Annotator": r'"shape_attributes"|"_via_',
        "Supervisely's JSON": r'"classTitle"',
        "Labelbox's JSON": r'"data_row"|"Labeled Data"',
        "VoTT's JSON": r'"asset"\s*:.*"regions"',
        COCO: r'"iscrowd"|"category_id"|"supercategory"',
    },
    ".xml": {CVAT: r"<annotations>\s*(<version>|<meta>|<image\b)", VOC: r"<bndbox>"},
    ".txt": {
        YOLO: r"^\s*\d+( +[01](\.[\d.e-]+)?){4}",
        "KITTI's labels": rf"^\w+( {_NUMBER}){{14}}",
        "DOTA's labels": rf"^imagesource:|^({_NUMBER} ){{8}}\S",
        "lines of coordinates": rf"^([\w.-]+[ ,\t]+)?({_NUMBER}[ ,\t]+){{3,}}{_NUMBER}([ ,\t]+\S+)?[ \t\r]*(\n|$)",
    },
}
BINARY_FORMATS = {
    **dict.fromkeys((".tfrecord", ".tfrecords", ".tfrec", ".record"), "TFRecord"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "a pickle"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), "SQLite"),
    **dict.fromkeys((".npy", ".npz"), "NumPy's format"),
    **{".mat": "MATLAB's format", ".mdb": "LMDB", ".rec": "RecordIO", ".mds": "MosaicML's MDS", ".avro": "Avro"},
}


def format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    patterns = _PATTERNS.get(suffix, {})
    head = ascii_head(path, 1 << 14) if patterns else ""
    found = (name for name, pattern in patterns.items() if re.search(pattern, head, re.DOTALL))
    return next(found, BINARY_FORMATS.get(suffix))
