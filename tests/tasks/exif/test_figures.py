import json

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base

from benchmarks import exif_splices
from samestep.tasks.exif.simulated import simulate_photos


@pytest.mark.slow
def test_the_figures_compare_a_run_with_its_own_first_weights_on_cameras_that_it_never_saw(tmp_path):
    photos = str(simulate_photos(tmp_path / "photos", per_camera=3, size=32)[0].parent)
    (tmp_path / "still.yaml").write_text("patch_size: 24\nmax_steps: 1\nbase_lr: 0\nseed: 3\n")
    out = tmp_path / "out"

    exif_splices.main(exif_splices.Options(photos, out, str(tmp_path / "still.yaml"), flat_fields=photos))

    figures = json.loads((out / "figures.json").read_text())
    splices, flat = figures["held-out cameras"], figures["flat fields"]
    assert splices["trained"] == pytest.approx(splices["untrained"]) and flat["trained"] == flat["untrained"]
    assert len({Image.open(path).getexif()[Base.Model] for path in (out / "training_photos").iterdir()}) == 6
    share = np.mean([np.asarray(Image.open(path)).mean() for path in (out / "splices").glob("truth*")])
    assert splices["random map"]["p_map"] == pytest.approx(share, abs=0.05)
    assert (flat["trained"]["chance"], flat["trained"]["models_trained_on"]) == (1 / 8, 6)
