"""A wide bank of fixed filters, which describes a window well before anything has been learned.

A few dozen labels cannot train thousands of filters, but they can weigh them. Three families are used, each at
every scale from one sample to the whole window: thresholded random kernels (as in MiniRocket), kernels that
compete in groups (as in Hydra) and short shapes like those of the training signals (as in dilated shapelet transforms).
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from samestep.engine.toolkit import full_float32

TAPS = 9
GROUP = 8  # kernels that compete with each other
THRESHOLDS = 3
_SCALES, _GROUPS = 12, 12
_SLOPE_LAG = 3  # samples: a difference of neighbours is mostly noise
_BLENDED = 1024  # pieces of signal, whose mean and covariance the shapes are drawn with
_CHUNK = 1 << 12  # samples filtered at once: few enough to stay in a CPU's cache


class Scale(nn.Module):
    """The filters of one dilation, applied at every `hop`-th sample."""

    kernels: Tensor
    offsets: Tensor
    thresholds: Tensor
    shapes: Tensor
    radii: Tensor

    def __init__(self, channels: int, dilation: int, groups: int, hop: int = 1) -> None:
        super().__init__()
        self.dilation, self.hop = dilation, hop
        self.register_buffer("kernels", torch.zeros(groups * GROUP, 2 * channels * TAPS))
        self.register_buffer("offsets", torch.zeros(groups * GROUP, 1))
        self.register_buffer("thresholds", torch.zeros(THRESHOLDS, groups * GROUP, 1))
        self.register_buffer("shapes", torch.zeros(2, groups * GROUP // 3, channels * TAPS))  # as is, and normalised
        self.register_buffer("radii", torch.zeros(2, groups * GROUP // 3, 1))

    def forward(self, signal: Tensor, inside: Tensor) -> list[Tensor]:
        """`signal` is [batch, 2 * channels, time], values then differences; `inside` is [batch, time]."""
        inside = inside[:, :: self.hop]
        taps, weights = self._taps(signal), (inside / inside.sum(1, keepdim=True))[..., None].float()
        # A product with `weights` is the mean over time.
        responses = self.kernels.float() @ taps.flatten(1, 2) + self.offsets
        above = [(responses - level).sign_() @ weights for level in self.thresholds]
        rivals = responses.unflatten(1, (-1, GROUP))
        wins, sums = [], []
        for best in (rivals.amax(2, keepdim=True), rivals.amin(2, keepdim=True)):
            won = (rivals - best).sign_().abs_().neg_().add_(1).flatten(1, 2)
            wins.append(won @ weights)
            sums.append(won.mul_(responses).abs_() @ weights)
        features = [torch.cat(above, 1), torch.cat(wins, 1).sqrt(), torch.cat(sums, 1).sqrt()]
        for pieces, shapes, radii in zip(self._pieces(taps), self.shapes, self.radii, strict=True):
            distances = _squared_distances(shapes.float(), pieces, inside)
            features.append((distances.amin(2, keepdim=True).sqrt() + 0.01).log())
            features.append(((radii - distances).sign_().relu_() @ weights).sqrt())
        return [feature[..., 0] for feature in features]

    def fit(self, signal: Tensor, inside: Tensor, generator: torch.Generator, copies: bool) -> None:
        """Draw the kernels, and take thresholds and shapes from these windows. With `copies`, shapes are raw pieces."""
        count, channels = len(self.kernels), signal.shape[1] // 2
        weights = torch.randn(count, 1, TAPS, generator=generator)
        third = count // GROUP // 3 * GROUP
        # A third of the kernels see the signal's level, a third only its shape, and a third its differences.
        weights[third:] -= weights[third:].mean(2, keepdim=True)
        mixed = (min(channels, 9) + 1) ** torch.rand(count // GROUP, 1, generator=generator)
        chosen = torch.rand(count // GROUP, channels, generator=generator).argsort(1) < mixed.long()
        signs = chosen.repeat_interleave(GROUP, 0) * torch.randn(count, channels, generator=generator).sign()
        kernels = (signs[..., None] * weights / weights.norm(dim=2, keepdim=True)).flatten(1)
        self.kernels[: 2 * third, : channels * TAPS] = kernels[: 2 * third]
        self.kernels[2 * third :, channels * TAPS :] = kernels[2 * third :]
        # Without these, rounding would break the ties on flat stretches, and differently for each batch shape.
        self.offsets.copy_(1e-4 * torch.rand(count, 1, generator=generator))

        def draw(number: int) -> tuple[Tensor, Tensor]:
            rows = torch.randint(len(signal), (number,), generator=generator)
            return rows, (torch.rand(number, generator=generator) * inside[rows].sum(1)).long()

        reach = TAPS // 2 * self.dilation
        padded = pad(signal, (reach, reach))

        def draw_taps(number: int) -> Tensor:
            rows, times = draw(number)
            return padded[rows[:, None], :, times[:, None] + self.dilation * torch.arange(TAPS)].mT

        for level in self.thresholds:
            level[:, 0] = (draw_taps(count).flatten(1) * self.kernels).sum(1) + 3e-4
        if not copies:
            self._blend_shapes(draw_taps(_BLENDED), generator)
        for kind, (shapes, radii) in enumerate(zip(self.shapes, self.radii, strict=True)):
            for shape, radius, row, time in zip(shapes, radii, *draw(len(shapes)), strict=True):
                pieces = self._pieces(self._taps(signal[row][None, :, inside[row]]))[kind][0]
                if copies:
                    # Noise keeps a shape from matching the window that it came from better than any new one could.
                    found = pieces[:, time // self.hop]
                    shape.copy_(found + 0.1 * found.std() * torch.randn(found.shape, generator=generator))
                radius.fill_((pieces - shape[:, None]).square().sum(0).quantile(0.1) * 1.001 + 1e-4)

    def _blend_shapes(self, taps: Tensor, generator: torch.Generator) -> None:
        """Draw them from a normal distribution that is fitted to these pieces, so that none is a real piece."""
        for shapes, pieces in zip(self.shapes, self._pieces(taps[..., None]), strict=True):
            mean = pieces[..., 0].mean(0)
            weights = torch.randn(len(shapes), len(pieces), generator=generator) / len(pieces) ** 0.5
            shapes.copy_(mean + weights @ (pieces[..., 0] - mean))
        self.shapes[1] /= self.shapes[1].norm(dim=1, keepdim=True) + 1e-3

    def _taps(self, signal: Tensor) -> Tensor:
        """[batch, rows, TAPS, time]: what a kernel sees around each sample."""
        reach = TAPS // 2 * self.dilation
        return pad(signal, (reach, reach)).unfold(2, signal.shape[2], self.dilation)[..., :: self.hop].contiguous()

    def _pieces(self, taps: Tensor) -> tuple[Tensor, Tensor]:
        values = taps[:, : taps.shape[1] // 2]
        centred = (values - values.mean(2, keepdim=True)).flatten(1, 2)
        return values.flatten(1, 2), centred / (centred.square().sum(1, keepdim=True).sqrt() + 1e-3)


def _squared_distances(shapes: Tensor, pieces: Tensor, inside: Tensor) -> Tensor:
    """[batch, shapes, time], and far away outside the window."""
    own = pieces.square().sum(1, keepdim=True).masked_fill_(~inside[:, None], 1e30)
    return (-2 * shapes @ pieces).add_(own).add_(shapes.square().sum(-1, keepdim=True)).relu_()


class Filters(nn.Module):
    """Has no parameters: `adapt` sets its buffers from training windows, without their labels."""

    centre: Tensor
    spread: Tensor
    shares: Tensor

    def __init__(self, channels: int, length: int, groups: int = _GROUPS, hop: int = 1, copies: bool = True) -> None:
        super().__init__()
        self.copies = copies
        dilations = np.geomspace(1, max(1, (length - 1) / (TAPS - 1)), _SCALES).astype(int)
        self.scales = nn.Sequential(*(Scale(channels, int(dilation), groups, hop) for dilation in dilations))
        kernels = _SCALES * groups * GROUP
        self.families = [THRESHOLDS * kernels, 2 * kernels, 2 * kernels, *[kernels // 3] * 4]  # as `Scale` lists them
        self.size, self.hop = sum(self.families), hop
        sizes = torch.tensor(self.families)
        # Each family counts as much as the next, however many features it has.
        self.register_buffer("shares", sizes.repeat_interleave(sizes).rsqrt(), persistent=False)
        self.register_buffer("centre", torch.zeros(self.size))
        self.register_buffer("spread", torch.ones(self.size))

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        """[batch, size], standardised."""
        with torch.no_grad(), full_float32(values.device):
            return self._standard(self._measure(values, inside))

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        """Draw the filters from these windows, move to `device`, and return the windows' standardised features."""
        generator, signal = torch.Generator().manual_seed(seed % 2**64), _signal(values, inside)
        for scale in self.scales:
            assert isinstance(scale, Scale)
            scale.fit(signal, inside, generator, self.copies)
        self.to(device)
        with full_float32(device):
            features = self._measure(values.to(device), inside.to(device))
        self.centre.copy_(features.mean(0))
        spreads = features.std(0, correction=0).split(self.families)
        self.spread.copy_(torch.cat([each + 0.05 * each.mean() + 1e-4 for each in spreads]))
        return self._standard(features)

    def _measure(self, values: Tensor, inside: Tensor) -> Tensor:
        size = max(1, _CHUNK * self.hop // values.shape[2]) * (1 if values.is_cpu else 32)
        rows = []
        for signal, within in zip(_signal(values, inside).split(size), inside.split(size), strict=True):
            families = zip(*(scale(signal, within) for scale in self.scales), strict=True)
            rows.append(torch.cat([features for family in families for features in family], 1))
        return torch.cat(rows)

    def _standard(self, features: Tensor) -> Tensor:
        return ((features - self.centre) / self.spread).clamp(-3, 3).mul(self.shares).float()


class Slopes(Filters):
    """The same filters on the signal's slope, where a trend or an offset no longer hides the detail."""

    gain: Tensor

    def __init__(self, channels: int, length: int, groups: int = _GROUPS, hop: int = 1, copies: bool = True) -> None:
        super().__init__(channels, length, groups, hop, copies)
        self.register_buffer("gain", torch.ones(channels, 1))

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        return super().forward(_slopes(values, inside) * self.gain, inside)

    def adapt(self, values: Tensor, inside: Tensor, seed: int, device: torch.device) -> Tensor:
        slopes = _slopes(values, inside)
        self.gain.copy_(1 / (slopes.norm(dim=(0, 2))[:, None] / inside.sum().sqrt() + 1e-6))
        return super().adapt(slopes.mul_(self.gain), inside, seed, device)


class FilterBank(Filters):
    """A window's RBF kernel similarity to some training windows, the landmarks. Only saved models have one."""

    landmarks: Tensor
    sharpness: Tensor
    unmix: Tensor  # the inverse of the landmarks' own kernel matrix

    def __init__(self, channels: int, length: int, landmarks: int) -> None:
        super().__init__(channels, length)
        self.register_buffer("landmarks", torch.zeros(landmarks, self.size, dtype=torch.float16))
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("unmix", torch.zeros(landmarks, landmarks))

    def forward(self, values: Tensor, inside: Tensor) -> Tensor:
        """[batch, landmarks]. A landmark's own row is about 1 at itself and 0 at the others."""
        standard, landmarks = super().forward(values, inside), self.landmarks.float()
        with full_float32(standard.device):
            squares = standard.square().sum(1, keepdim=True) + landmarks.square().sum(1)
            distances = (squares - 2 * standard @ landmarks.T).relu()
            return (-self.sharpness * distances).exp().to(self.unmix.dtype) @ self.unmix


def principal_components(features: Tensor, count: int) -> Tensor:
    """[rows, count] with a mean square of 1. Columns beyond the features' rank are 0."""
    centred = features.cpu() - features.mean(0).cpu()
    variances, vectors = torch.linalg.eigh((centred @ centred.T).double())
    components = (vectors * variances.relu().sqrt()).flip(1)[:, :count]
    components *= components.pow(3).sum(0).sign()  # an eigenvector's sign is otherwise the library's choice
    components = pad(components, (0, count - components.shape[1]))
    return (components / components.square().mean().sqrt().clamp(min=1e-6)).float()


def _signal(values: Tensor, inside: Tensor) -> Tensor:
    return (torch.cat([values, pad(values.diff(dim=2), (1, 0))], 1) * inside[:, None]).float()


def _slopes(values: Tensor, inside: Tensor) -> Tensor:
    earlier = torch.cat([values[..., :1].expand(-1, -1, _SLOPE_LAG), values], 2)[..., : values.shape[2]]
    return (values - earlier) * inside[:, None]
