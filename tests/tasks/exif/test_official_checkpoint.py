import argparse
import os

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional

import samestep
from samestep.cli import main
from samestep.tasks.common.towers.text import save_tokenizer, word_tokenizer
from samestep.tasks.exif.localization.finder import load_finder
from samestep.tasks.exif.official_checkpoint import read_checkpoint
from samestep.tasks.exif.options import FinderOptions
from samestep.tasks.exif.simulated import simulate_photos
from samestep.utils.errors import UserError

PATCHES = np.random.default_rng(0).integers(0, 256, (2, 40, 40, 3), dtype=np.uint8)


class Bottleneck(nn.Module):
    """With torchvision's names, and as there, the stride on the 3 x 3 convolution."""

    def __init__(self, before, width, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        shortcut = nn.Conv2d(before, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential(*(shortcut if before != 4 * width else ()))

    def forward(self, x):
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(inner)) + self.downsample(x)).relu()


class ResNet50(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        before = width
        for stage, depth in enumerate((3, 4, 6, 3)):
            inner = width << stage
            blocks = [Bottleneck(before, inner, 2 if stage else 1)]
            blocks += [Bottleneck(4 * inner, inner, 1) for _ in range(depth - 1)]
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
            before = 4 * inner
        self.fc = nn.Linear(before, classes)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def unsettle(resnet):
    """Give every BatchNorm values of its own, so that swapping any two would show."""
    for layer in resnet.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        if isinstance(layer, nn.BatchNorm2d):
            for values, centre in ((layer.weight, 1), (layer.bias, 0), (layer.running_mean, 0), (layer.running_var, 1)):
                values.data.uniform_(centre - 0.2, centre + 0.2)
    return resnet.eval()


def as_published(resnet):
    mean, std = torch.tensor([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
    with torch.no_grad():
        vectors = functional.normalize(resnet(((torch.tensor(PATCHES) / 255 - mean) / std).permute(0, 3, 1, 2)))
    assert (vectors[0] - vectors[1]).abs().max() > 1e-3
    return vectors


def save_checkpoint(path, prefix="model.", **towers):
    state = {f"{prefix}{part}.{name}": each for part in towers for name, each in towers[part].state_dict().items()}
    state[f"{prefix}unused.weight"] = torch.ones(3)
    torch.save({"model": state, "epoch": 3, "args": argparse.Namespace(lr=1e-4), "best": np.float64(1)}, path)
    return str(path)


@pytest.mark.parametrize("source", ["by hand", "torchvision"])
@pytest.mark.slow
def test_a_resnet_50_in_torchvisions_layout_gives_the_same_embeddings(tmp_path, source):
    torch.manual_seed(0)
    resnet = ResNet50(64, 768) if source == "by hand" else pytest.importorskip(source).models.resnet50(num_classes=768)
    # torchvision documents 25,557,032 weights with a head of 1,000 classes.
    assert sum(each.numel() for each in resnet.parameters()) == 25_557_032 - 2049 * (1000 - 768)
    finder = load_finder(save_checkpoint(tmp_path / "full.pth", visual=unsettle(resnet)), FinderOptions(device="cpu"))
    assert finder.tower.preprocessing.height == 124
    np.testing.assert_allclose(finder.embed(PATCHES), as_published(resnet), atol=1e-6)


def test_training_and_splice_start_from_the_authors_layout(tmp_path):
    torch.manual_seed(0)
    tokenizer = word_tokenizer(["make model: simulated"])
    save_tokenizer(tokenizer, tmp_path / "tokenizer")
    config = transformers.DistilBertConfig(vocab_size=len(tokenizer), dim=128, n_heads=2, n_layers=1, hidden_dim=16)
    resnet, distilbert = unsettle(ResNet50(4, 128)), transformers.DistilBertModel(config).eval()
    path = save_checkpoint(tmp_path / "wrapper.pth", "module.model.", visual=resnet, transformer=distilbert)
    photo = simulate_photos(tmp_path / "photos", per_camera=1, size=128)[0]

    flags = f"--train_data {photo.parent} --pretrained_weights {path} --text_model {tmp_path / 'tokenizer'}"
    main(f"train exif {flags} --tags Model --max_steps 1 --lr 0 --checkpoint_dir {tmp_path / 'run'}".split())
    for name, model in (("theirs", path), ("ours", tmp_path / "run")):
        main(f"splice {model} {photo} --out {tmp_path / name}".split())

    model = samestep.load(tmp_path / "run")
    np.testing.assert_allclose(model.encode_patches(PATCHES), as_published(resnet), atol=1e-6)
    hidden = distilbert(torch.tensor([tokenizer("Model: Elm")["input_ids"]])).last_hidden_state.detach()
    texts = model.encode_texts(["Model: Elm", "Make: Simulated, Model: Larch"])
    np.testing.assert_allclose(texts[:1], functional.normalize(hidden.mean(1)), atol=1e-6)
    maps = [np.load(tmp_path / name / f"{photo.stem}.npy") for name in ("theirs", "ours")]
    assert maps[0].shape == Image.open(photo).size
    np.testing.assert_allclose(*maps, atol=1e-6)


def test_pickled_code_is_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"model": {}, "extra": Trap()}, tmp_path / "a.pth")
    with pytest.raises(UserError, match="asks to run Python code"):
        read_checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_cut_off_incomplete_and_foreign_checkpoints_are_named(tmp_path):
    resnet, path = ResNet50(4, 8), tmp_path / "a.pth"
    del resnet.layer2[1].bn2
    with pytest.raises(UserError, match="incomplete or odd"):
        load_finder(save_checkpoint(path, visual=resnet), FinderOptions(device="cpu"))
    with pytest.raises(UserError, match=r"has no model\.visual\.conv1\.weight"):
        load_finder(save_checkpoint(path, other=resnet), FinderOptions(device="cpu"))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"cut off|not a whole"):
        load_finder(str(path), FinderOptions(device="cpu"))
