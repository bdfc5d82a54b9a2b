"""What is timed. Each command runs in the folder of its input, and the models come from the small input's runs."""

from typing import NamedTuple

EVENTS_A_RECORDING = 120
# Of each kind of input: how many the small one has, and the large one, which is ten times a usual first try.
COUNTS = {
    "photos": (40, 1000),
    "few_photos": (2, 40),
    "texts": (10, 5000),
    "questions": (2, 80),
    "epochs": (3 * EVENTS_A_RECORDING, 50 * EVENTS_A_RECORDING),
    "meshes": (24, 1000),
    "few_meshes": (1, 20),
    "samples": (4, 240),
    "requests": (2, 500),
}
VLM, LANGUAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM_IMAGE_SIZE, NEW_TOKENS, PROMPT = 256, 16, "Describe the picture in detail."


class Case(NamedTuple):
    """A command begins with `samestep`, or with a function of `programs`. `{count}` is the size of its input."""

    name: str
    unit: str | None  # a key of COUNTS, or None where the time does not depend on an input
    command: str
    peer: tuple[str, str] | None = None  # its name and its command


_TOWERS = "--image_model microsoft/resnet-18 --text_model sentence-transformers/all-MiniLM-L6-v2 --image_size 96"
_TINY = "--image_model tiny --text_model tiny"
_EVENTS = "--events Marker --event_window 0 0.8 --band 1 30"
_SHORT = f"--max_new_tokens {NEW_TOKENS}"


def _training(name: str, task: str, unit: str, data: str, flags: str) -> Case:
    """One epoch, with the validation, the checkpoint and the export."""
    command = f"samestep train {task} --train_data {data} --max_epoch 1 --checkpoint_dir runs/{name} {flags}"
    return Case(f"train {name}", unit, command)


# These make the models, so they run on the small input whichever cases are chosen.
MAKERS = [
    _training("contrastive", "contrastive", "photos", "photos", _TOWERS),
    _training("exif", "exif", "photos", "photos", "--patch_size 48"),
    _training("finetune", "finetune", "epochs", "recordings", "--config recipes/finetune_erp.yaml"),
    _training("mesh", "mesh", "meshes", "meshes", "--width 64 --layers 2 --heads 2 --max_faces 64"),
    _training("points", "mesh", "meshes", "meshes", "--config recipes/mesh_points.yaml --quality_samples 2"),
    Case(
        "export sentence-transformers",
        None,
        "samestep export ../small/runs/contrastive --format sentence-transformers --out exported",
    ),
    Case("pyRiemann's fit", None, "fit_pyriemann"),
]
_DUAL, _SERIES = "../small/runs/contrastive", "../small/runs/finetune"
CASES = [
    *MAKERS[:-1],
    _training("vlm", "vlm", "photos", "photos", f"{_TINY} --image_size 64"),
    _training("pretrain", "pretrain", "epochs", "recordings", "--window 256"),
    Case("inspect contrastive", "photos", "samestep inspect contrastive photos"),
    Case("inspect vlm", "photos", "samestep inspect vlm photos"),
    Case("inspect exif", "photos", "samestep inspect exif photos"),
    Case("inspect finetune", "epochs", f"samestep inspect finetune recordings {_EVENTS}"),
    Case("inspect mesh", "meshes", "samestep inspect mesh meshes"),
    Case(
        "embed images",
        "photos",
        f"samestep embed {_DUAL} photos --out index.parquet",
        ("sentence-transformers", "embed_in_sentence_transformers ../small/exported photos"),
    ),
    Case(
        "embed texts",
        "texts",
        f"samestep embed {_DUAL} texts.txt --out texts.parquet",
        ("sentence-transformers", "embed_in_sentence_transformers ../small/exported texts.txt"),
    ),
    Case("embed recordings", "epochs", f"samestep embed {_SERIES} recordings --out windows.parquet"),
    Case("search", "photos", f"samestep search {_DUAL} photos 'a brown dog'"),
    Case("serve", "requests", f"ask_server {_DUAL} ../small/photos {{count}}"),
    Case("classify", "photos", f"samestep classify {_DUAL} photos --labels dog beach house"),
    Case("eval", "photos", f"samestep eval {_DUAL} --data photos --split all"),
    Case("clean", "photos", f"samestep clean {_DUAL} photos --out kept.csv"),
    Case("mine", "photos", f"samestep mine {_DUAL} photos --out mined.csv"),
    Case("export onnx", None, f"samestep export {_DUAL} --format onnx --out onnx"),
    Case("splice", "few_photos", "samestep splice ../small/runs/exif few_photos --out maps"),
    Case(
        "caption images",
        "few_photos",
        f"samestep caption {VLM} few_photos --image_size {VLM_IMAGE_SIZE} --prompt '{PROMPT}' {_SHORT}",
        ("generate", "caption_in_transformers"),
    ),
    Case(
        "caption table",
        "questions",
        f"samestep caption {LANGUAGE_MODEL} questions.csv {_SHORT}",
        ("generate", "answer_in_transformers"),
    ),
    Case(
        "predict",
        "epochs",
        f"samestep predict {_SERIES} recordings --out predictions.csv",
        ("MNE and pyRiemann", "predict_in_pyriemann"),
    ),
    Case("sample", "samples", "samestep sample ../small/runs/mesh --count {count} --out samples"),
    Case("remesh", "few_meshes", "samestep remesh ../small/runs/points few_meshes --out remeshed --faces 50"),
    Case("compare", None, f"samestep compare {_DUAL} ../small/runs/exif"),
    Case("cache", None, "samestep cache"),
    Case("model.encode_images", "photos", f"encode_images {_DUAL}"),
    Case("model.encode_texts", "texts", f"encode_texts {_DUAL}"),
    Case("model.answer", "questions", "answer"),
    Case("model.predict", "epochs", f"predict {_SERIES} {{count}}"),
    Case("samestep.fit", "photos", "fit"),
]
