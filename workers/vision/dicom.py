"""The first frame of a DICOM file, as a viewer shows it (the standard's part 3, C.11)."""

import io
from typing import Any

import numpy as np
from PIL import Image

from labelfleet.workers.vision.levels import Window, stretched, white_level


def read_header(data: bytes) -> Any:
    try:
        import pydicom
    except ImportError:
        raise ValueError("DICOM needs an extra: pip install 'labelfleet[dicom]'") from None
    header = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in header:
        raise ValueError("this DICOM file holds no image")
    # An enhanced file keeps its rescale and window with its frames.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in header.get(groups, [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(name, [])[:1]:
                    header.update(item)
    return header


def render(header: Any) -> Image.Image:
    from pydicom.pixels import pixel_array

    stored = pixel_array(header, index=0)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return _from_palette(stored, header)
    if stored.ndim == 3:
        bits = header.BitsStored
        return stretched(stored, (0, white_level(stored.max()) if bits == 16 else 2**bits - 1))
    values, window = _windowed(_rescaled(stored, header), header)
    inverted = (
        header.PhotometricInterpretation == "MONOCHROME1"
        or header.get("PresentationLUTShape") == "INVERSE"
    )
    return stretched(values, window, inverted, None if window else _padding(stored, header))


def _rescaled(stored: np.ndarray, header: Any) -> np.ndarray:
    if tables := header.get("ModalityLUTSequence"):
        return _looked_up(stored, tables[0].LUTDescriptor, tables[0].LUTData, header)
    if header.get("RescaleSlope") is None or header.get("RescaleIntercept") is None:
        return stored
    values = stored * np.float64(header.RescaleSlope)
    values += float(header.RescaleIntercept)
    return values


def _windowed(values: np.ndarray, header: Any) -> tuple[np.ndarray, Window | None]:
    tables = header.get("VOILUTSequence")
    if tables and tables[0].get("LUTData") is not None:
        return _looked_up(values, tables[0].LUTDescriptor, tables[0].LUTData, header), None
    if header.get("WindowCenter") is None or not header.get("WindowWidth"):
        return values, None
    centre, width = (float(np.ravel(v)[0]) for v in (header.WindowCenter, header.WindowWidth))
    if header.get("VOILUTFunction") == "SIGMOID":
        return np.tanh(2 * (values - centre) / width), (-1, 1)
    exact = header.get("VOILUTFunction") == "LINEAR_EXACT"
    return values, (centre - width / 2, centre + width / 2 - (0 if exact else 1))


def _padding(stored: np.ndarray, header: Any) -> np.ndarray | None:
    """The pixels outside the scanner's field."""
    ends = [header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if ends[0] is None:
        return None
    # The cast reads 63536 as -2000 where a signed value was written as an unsigned one.
    limits = np.array([end for end in ends if end is not None]).astype(stored.dtype)
    return (stored >= limits.min()) & (stored <= limits.max())


def _from_palette(stored: np.ndarray, header: Any) -> Image.Image:
    from pydicom.pixels import apply_color_lut

    if "RedPaletteColorLookupTableData" in header:
        descriptor = header.RedPaletteColorLookupTableDescriptor
        tables = (
            header.get(f"{one}PaletteColorLookupTableData") for one in ("Red", "Green", "Blue")
        )
        colours = np.dstack([_looked_up(stored, descriptor, table, header) for table in tables])
    else:  # a segmented palette
        colours = apply_color_lut(stored, header)[..., :3]
    # Whatever the descriptor says, 8-bit entries are often written in 16 bits.
    return stretched(colours, (0, 255 if colours.max() <= 255 else 2**16 - 1))


def _looked_up(values: np.ndarray, descriptor: Any, entries: Any, header: Any) -> np.ndarray:
    """pydicom's own look-ups hold the index in the entries' type, so it wraps at 256."""
    count, first = descriptor[0] % 2**16 or 2**16, descriptor[1]
    if isinstance(entries, bytes):
        words = "<u2" if header.original_encoding[1] else ">u2"
        entries = np.frombuffer(entries, words if len(entries) >= 2 * count else "u1")
    table = np.ravel(entries)[:count].astype(np.uint16)
    return table[(values.astype(np.int32) - first).clip(0, len(table) - 1)]
