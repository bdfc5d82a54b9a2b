"""Candidate vertices: where a cloud's planes meet, where its surface ends, and evenly spread over the rest."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from samestep.tasks.mesh.points.cloud import NEIGHBOURS, Cloud, Singles, dot, length, unit
from samestep.tasks.mesh.tokenization.grid import Ints, quantise


@dataclass(frozen=True)
class Corners:
    """The most telling come first, so any first few outline the shape."""

    places: Singles  # [candidates, 3], each in a grid cell of its own
    strength: Singles  # near 1 for a clear corner, and near 0 inside a face
    traits: Singles  # [candidates, 6]: for the model
    around: Ints  # [candidates, 8]: the nearest points

    def __len__(self) -> int:
        return len(self.places)


def find_corners(cloud: Cloud, count: int) -> Corners:
    places, planes, crease = _meet_planes(cloud)
    places, votes = _agree(cloud, places, planes == 3)
    places, rim = _reach_rim(cloud, places, planes, crease)
    strength = 0.05 + 0.05 * (planes > 1) + np.maximum(0.9 * votes / (votes + 2), 0.6 * rim**2)
    chosen, apart = _spread(places, strength.astype(np.float32), count, 0.25 * cloud.spacing + 3 * cloud.noise)
    traits = [strength, np.log1p(votes) / 2, planes == 2, rim, cloud.flatness]
    table = np.stack([*(trait[chosen] for trait in traits), np.log1p(apart / cloud.spacing) / 2], 1).astype(np.float32)
    return Corners(places[chosen], table[:, 0], table, cloud.tree.query(places[chosen], 8)[1])


def _meet_planes(cloud: Cloud) -> tuple[Singles, Ints, Singles]:
    """Slide each point along its plane onto the nearest other plane, and then along that crease onto a third.

    Returns the places, how many planes meet at each, and the direction of the crease.
    """
    rows = np.arange(len(cloud.points))
    normals = cloud.normals.take(cloud.neighbours, axis=0)  # [points, neighbours, 3]
    levels = dot(cloud.normals, cloud.feet).take(cloud.neighbours)
    trusted = cloud.flatness.take(cloud.neighbours) > 3.5 / NEIGHBOURS  # any trial plane holds two neighbours
    steep = min(0.12 + 3 * cloud.noise / cloud.spacing, 0.45)  # the sine of the least angle that is not noise

    def slide(start: Singles, slopes: Singles, able: np.ndarray) -> tuple[Singles, Ints]:
        distances = (levels - dot(normals, start[:, None])) / np.where(np.abs(slopes) > steep, slopes, np.nan)
        able = able[:, None] & trusted & (np.abs(distances) < 1.5 * cloud.reach)
        first = able.argmax(1)
        return np.where(able.any(1), distances[rows, first], np.nan), first

    own = cloud.flatness > 3.5 / NEIGHBOURS
    sines = np.sqrt(np.maximum(1 - np.square(dot(normals, cloud.normals[:, None])), 0))
    across, second = slide(cloud.feet, sines, own)
    crease = unit(np.cross(cloud.normals, normals[rows, second]))
    on_crease = cloud.feet + np.cross(crease, cloud.normals) * across[:, None]
    along, _ = slide(on_crease, dot(normals, crease[:, None]), np.isfinite(across))
    on_corner = on_crease + crease * along[:, None]

    places, planes = cloud.feet.copy(), np.ones(len(rows), np.int64)
    for number, moved, slack in ((2, on_crease, 1.0), (3, on_corner, 2.2)):
        found = np.flatnonzero(np.isfinite(moved[:, 0]))
        found = found[cloud.tree.query(moved[found])[0] < slack * cloud.spacing]  # planes also meet in mid-air
        places[found], planes[found] = moved[found], number
    return places, planes, crease


def _agree(cloud: Cloud, places: Singles, is_corner: np.ndarray) -> tuple[Singles, Singles]:
    """Many points find a true corner. Each moves to the mean of those that agree with it, and counts them."""
    found = places[is_corner]
    places, votes = places.copy(), np.zeros(len(places), np.float32)
    if len(found):
        radius = 0.15 * cloud.spacing + 4 * cloud.noise
        distances, others = KDTree(found).query(found, 12, distance_upper_bound=radius)
        agree = np.isfinite(distances)
        votes[is_corner] = agree.sum(1)
        places[is_corner] = (found.take(others, axis=0, mode="clip") * agree[..., None]).sum(1) / agree.sum(1)[:, None]
    return places, votes


def _reach_rim(cloud: Cloud, places: Singles, planes: Ints, crease: Singles) -> tuple[Singles, Singles]:
    """Where the surface ends, all neighbours lie to one side. Such a place moves out to the last of them.

    Returns the places, and from 0 to 1 how one-sided each is.
    """
    around = cloud.feet.take(cloud.neighbours, axis=0)
    means = np.einsum("pni->pi", around) / NEIGHBOURS
    wider = np.einsum("pni->pi", means.take(cloud.neighbours, axis=0)) / NEIGHBOURS  # steadier than one neighbourhood
    outward = places - wider
    in_plane = outward - cloud.normals * dot(outward, cloud.normals)[:, None]
    outward = np.where(planes[:, None] == 1, in_plane, crease * dot(outward, crease)[:, None])
    beyond = dot(around - places[:, None], unit(outward)[:, None]).max(1)
    # Beside a crease the neighbours are one-sided too, but some of them leave the plane.
    is_rim = (planes == 2) | ((planes == 1) & (cloud.flatness > 0.8 * np.median(cloud.flatness)))
    is_rim &= beyond < 0.4 * cloud.spacing
    rim = is_rim * (2 * length(outward) / cloud.reach - 0.8).clip(0, 1)
    return places + unit(outward) * ((rim > 0) * np.maximum(beyond, 0))[:, None], rim


def _spread(places: Singles, strength: Singles, count: int, least: float) -> tuple[Ints, Singles]:
    """Farthest point sampling, weighted by strength. Returns those chosen, and each one's distance from the earlier."""
    strongest = np.argsort(-strength, kind="stable")
    pool = strongest[np.unique(quantise(places[strongest].astype(np.float64)), return_index=True)[1]]  # one a cell
    places, weights = places[pool], np.square(strength[pool])
    squares, ones = dot(places, places)[:, None], np.ones((len(pool), 1), np.float32)
    # One product gives the squared distance, less that of `least`.
    left, right = np.hstack([squares - least**2, -2 * places, ones]), np.hstack([ones, places, squares]).T.copy()
    room = squares[:, 0] + 1
    chosen: list[int] = []
    apart = []
    while len(chosen) < count and room[best := int((room * weights).argmax())] > 0:
        chosen.append(best)
        apart.append(room[best])
        np.minimum(room, left[best] @ right, out=room)
        room[best] = 0
    return pool[chosen], np.sqrt(np.array(apart, np.float32))
