"""How far apart pairs of signatures are. A distance runs from 0 to about 1.4 for strangers."""

import numpy as np

from labelfleet.orchestrator.features.images.neighbours import unit
from labelfleet.workers.vision.signature import (
    ACROSS,
    CONTRAST,
    CONTRAST_STEPS,
    DOWN,
    FREQUENCIES,
    GREY,
    TINTS,
    WAVES,
    WEIGHTS,
)

# The finest waves fade out, since a shift mixes them with those that a signature lacks.
FILTER = (np.cos(np.pi / 2 * WEIGHTS / FREQUENCIES) / np.sqrt(WEIGHTS)).astype(np.float32)
LARGEST_SHIFT, LARGEST_ZOOM = 0.08, 0.16  # as shares of a side
LARGEST_GAIN = 1.6  # of contrast
LARGEST_TINT_CHANGE = 0.25

_AMPLITUDES = FILTER * np.where(DOWN * ACROSS, 1, 0.5**0.5).astype(np.float32)
_ANGLES = np.pi * np.arange(FREQUENCIES, dtype=np.float32)
_POINTS = np.linspace(-0.42, 0.42, 10, dtype=np.float32)  # from the centre, along each side
_TRANSPOSED = np.arange(len(DOWN)) + ACROSS - DOWN


def distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.linalg.norm(unit(one[:, WAVES] * FILTER) - unit(other[:, WAVES] * FILTER), axis=1)


def aligned_distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """After two Gauss-Newton steps have shifted and zoomed each picture half way to the other."""
    waves = np.zeros((2, len(one), FREQUENCIES, FREQUENCIES), np.float32)
    waves[:, :, DOWN, ACROSS] = np.stack([one[:, WAVES], other[:, WAVES]]) * _AMPLITUDES
    warp = np.zeros((len(one), 2, 2), np.float32)  # for each axis, a shift and a zoom
    halves, limits = np.array([[0.5, -0.5], [LARGEST_SHIFT, LARGEST_ZOOM]], np.float32)
    for last in (False, False, True):
        moves = np.multiply.outer(halves, warp[..., :1] + warp[..., 1:] * _POINTS)
        angles = (0.5 + _POINTS + moves)[..., None] * _ANGLES  # (2, pairs, axis, point, frequency)
        cosines = np.cos(angles)
        lines = waves @ cosines[:, :, 1].mT
        pictures = cosines[:, :, 0] @ lines
        pictures -= pictures.mean((2, 3), keepdims=True)
        lengths = np.linalg.norm(pictures, axis=(2, 3), keepdims=True) + 1e-9
        residual = np.diff(pictures / lengths, axis=0).reshape(len(one), _POINTS.size**2, 1)
        if not last:
            slopes = -np.sin(angles) * _ANGLES
            down = (slopes[:, :, 0] @ lines / lengths).mean(0)
            across = (cosines[:, :, 0] @ waves @ slopes[:, :, 1].mT / lengths).mean(0)
            jacobian = np.stack([down, down * _POINTS[:, None], across, across * _POINTS], 1)
            jacobian = jacobian.reshape(len(one), 4, _POINTS.size**2)
            step = np.linalg.solve(jacobian @ jacobian.mT + 0.1 * np.eye(4), jacobian @ residual)
            warp = (warp + step.reshape(-1, 2, 2)).clip(-limits, limits).astype(np.float32)
    return np.linalg.norm(residual, axis=(1, 2))


def same_colours(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether a change of brightness, or turning grey, could lead from one to the other."""
    gain = 2 ** ((one[:, CONTRAST] - other[:, CONTRAST].astype(float)) / CONTRAST_STEPS)
    tints = one[:, TINTS] / np.sqrt(gain[:, None]), other[:, TINTS] * np.sqrt(gain[:, None])
    change, strength = (np.linalg.norm(v, axis=1) for v in (tints[0] - tints[1], np.mean(tints, 0)))
    # The constant is what compression does to a tint.
    alike = change <= LARGEST_TINT_CHANGE * strength + 3
    turned_grey = (one[:, GREY] != other[:, GREY]) & (np.abs(np.log(gain)) < 0.1)
    return turned_grey | (alike & (np.abs(np.log(gain)) < np.log(LARGEST_GAIN)))


def in_one_orientation(signatures: np.ndarray, frequency: int) -> np.ndarray:
    """Those of the pictures mirrored and turned, so that the waves of an odd `frequency` agree."""
    across, down = np.flatnonzero((frequency == DOWN + ACROSS) & (DOWN * ACROSS == 0))
    result = signatures.copy()
    waves, tints = result[:, WAVES], result[:, TINTS].reshape(-1, 2, 2, 2)
    for axis, (frequencies, wave) in enumerate([(DOWN, down), (ACROSS, across)], 1):
        flipped = waves[:, wave] < 0
        waves[flipped] *= np.where(frequencies % 2, -1, 1).astype(np.int8)
        tints[flipped] = np.flip(tints[flipped], axis)
    turned = waves[:, across] < waves[:, down]
    waves[turned], tints[turned] = waves[turned][:, _TRANSPOSED], tints[turned].swapaxes(1, 2)
    return result
