"""A model whose vectors are given by two functions, for the commands that only embed."""

import uuid

import torch
from torch.nn import functional

from samestep.tasks.common.dual_encoder.encoder import encode_pictures
from samestep.tasks.common.towers.pixels import Preprocessing


class StandIn:
    """`of_pixels` gets uint8 [images, 3, side, side], and `of_texts` a list."""

    matryoshka_dims, device, tokenizer = (), torch.device("cpu"), None

    def __init__(self, of_pixels, of_texts, width, side=4):
        self._of_pixels, self._of_texts, self._key = of_pixels, of_texts, uuid.uuid4().hex
        self.width, self.preprocessing = width, Preprocessing(side, side)

    def space_id(self):
        return self._key

    def image_key(self):
        return f"{self._key} images"

    def text_key(self):
        return f"{self._key} texts"

    def encode_pixels(self, pixels):
        return functional.normalize(torch.as_tensor(self._of_pixels(pixels)).float())

    def encode_images(self, pictures, batch_size=32, num_workers=None):
        return encode_pictures(self, pictures, batch_size, num_workers)

    def encode_texts(self, texts, batch_size=256, allow_unknown=False):
        return functional.normalize(torch.as_tensor(self._of_texts(texts)).float())
