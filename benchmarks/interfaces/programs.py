"""What a user would write around samestep's Python names, and around its peers. Each imports only what it needs."""

import csv
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from benchmarks.interfaces.cases import LANGUAGE_MODEL, NEW_TOKENS, PROMPT, VLM, VLM_IMAGE_SIZE

_BATCH = 8  # that of `samestep caption`
_PIPELINE = Path("../small/pyriemann.pickle")


def _photos(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*.jpg"))


def _questions() -> list[str]:
    with Path("questions.csv").open(newline="") as file:
        return [row["prompt"] for row in csv.DictReader(file)]


def _load(name: str) -> Any:
    import samestep

    return samestep.load(name)


def encode_images(model: str) -> None:
    _load(model).encode_images(_photos("photos"))


def encode_texts(model: str) -> None:
    _load(model).encode_texts(Path("texts.txt").read_text().splitlines())


def answer() -> None:
    from dataclasses import replace

    model = _load(LANGUAGE_MODEL)
    model.prompting = replace(model.prompting, max_new_tokens=NEW_TOKENS)
    model.answer(None, _questions())


def predict(model: str, count: str) -> None:
    import numpy as np

    _load(model).predict(np.random.default_rng(0).normal(0, 5, (int(count), 8, 206)), preprocess=False)


def fit() -> None:
    import samestep

    towers = {"image_model": "tiny", "text_model": "tiny", "image_size": 64}
    samestep.fit("contrastive", train_data="photos", max_epoch=1, checkpoint_dir="runs/fit", **towers)


def ask_server(model: str, data: str, count: str) -> None:
    """One client, which asks for another text each time."""
    command = [sys.executable, "-m", "samestep.cli", "serve", model, data, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            (address,) = re.findall(r"http://127\.0\.0\.1:\d+", server.stdout.readline())
            for number in range(int(count)):
                with urlopen(f"{address}/search?q=brown+dog+{number}") as response:
                    assert json.load(response)["results"]
        finally:
            server.terminate()


def embed_in_sentence_transformers(model: str, data: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from sentence_transformers import SentenceTransformer

    names = list(map(str, _photos(data))) if Path(data).is_dir() else Path(data).read_text().splitlines()
    vectors = SentenceTransformer(model, device="cpu").encode(names)
    pq.write_table(pa.table({"name": names, "embedding": list(vectors)}), "peer.parquet")


def _generate(model: Any, processor: Any, chats: list[Any]) -> None:
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for start in range(0, len(chats), _BATCH):
        inputs = processor.apply_chat_template(chats[start : start + _BATCH], padding=True, **settings)
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        print(*processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True), sep="\n")


def caption_in_transformers() -> None:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    size = {"longest_edge": VLM_IMAGE_SIZE}
    processor = AutoProcessor.from_pretrained(VLM, size=size, max_image_size=size, padding_side="left")
    processor.image_seq_len = (VLM_IMAGE_SIZE // 64) ** 2
    parts = ([{"type": "image", "path": str(each)}, {"type": "text", "text": PROMPT}] for each in _photos("few_photos"))
    model = AutoModelForImageTextToText.from_pretrained(VLM, dtype="float32")
    _generate(model, processor, [[{"role": "user", "content": each}] for each in parts])


def answer_in_transformers() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, padding_side="left")
    _generate(model, tokenizer, [[{"role": "user", "content": each}] for each in _questions()])


def _epochs(path: Path) -> Any:
    import mne

    mne.set_log_level("error")
    raw = mne.io.read_raw_fif(path, preload=True).filter(1, 30)
    return mne.Epochs(raw, mne.find_events(raw), tmin=0, tmax=0.8, baseline=None, picks="eeg", preload=True)


def fit_pyriemann() -> None:
    from pyriemann.estimation import XdawnCovariances
    from pyriemann.tangentspace import TangentSpace
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    epochs = _epochs(min(Path("recordings").iterdir()))
    pipeline = make_pipeline(XdawnCovariances(nfilter=2, estimator="oas"), TangentSpace(), LogisticRegression())
    _PIPELINE.write_bytes(pickle.dumps(pipeline.fit(epochs.get_data(), epochs.events[:, 2])))


def predict_in_pyriemann() -> None:
    pipeline = pickle.loads(_PIPELINE.read_bytes())
    with Path("peer.csv").open("w", newline="") as file:
        for path in sorted(Path("recordings").iterdir()):
            csv.writer(file).writerows(pipeline.predict_proba(_epochs(path).get_data()))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
