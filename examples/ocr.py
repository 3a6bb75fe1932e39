"""Reads the text in an image with PaddleOCR's PP-OCR models, on the worker.

    python examples/ocr.py page.png detection.onnx recognition.onnx

One model finds the lines, and the other reads them. The recognition model lists its characters in
its metadata, as those of RapidOCR do. Only a mask, and then a code for each column, come back.
"""

import argparse

import numpy as np
import onnx
from PIL import Image
from scipy import ndimage

import opwire as ow

SHORTER_SIDE, STRIDE, LINE_HEIGHT = 736, 32, 48
IS_TEXT, GROWTH = 0.3, 1.6


def pixels(image: Image.Image, width: int, height: int) -> ow.Array:
    """The image as the models take it: a batch of one, in BGR, from -1 to 1."""
    rgb = ow.asarray(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    return (rgb[None, :, :, ::-1].transpose(0, 3, 1, 2).astype("float32") - 127.5) / 127.5


def find_lines(detector: ow.Model, image: Image.Image) -> list[tuple[float, ...]]:
    """The box of each line of text, from the top."""
    zoom = max(1, SHORTER_SIDE / min(image.size))
    width, height = (max(round(side * zoom / STRIDE), 1) * STRIDE for side in image.size)
    [chances] = detector(pixels(image, width, height))
    regions, _ = ndimage.label(np.asarray(chances[0, 0] > IS_TEXT))
    scales, boxes = np.array(image.size * 2) / ((width, height) * 2), []
    for n, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
        # The model marks only the middle of a line.
        area, length = (regions[rows, columns] == n).sum(), columns.stop - columns.start
        margin = GROWTH * area / (2 * (length + area / length))
        box = np.array([columns.start, rows.start, columns.stop, rows.stop]) * scales
        box += margin * np.array([-1, -1, 1, 1]) * scales
        if area / length >= 3:
            boxes.append(tuple(box.clip(0, image.size * 2)))
    return sorted(boxes, key=lambda box: box[1] + box[3])


def read_line(recognizer: ow.Model, line: Image.Image) -> ow.Array:
    """The likeliest character of each column, without CTC's repeats and blanks."""
    width = max(round(LINE_HEIGHT * line.width / line.height), LINE_HEIGHT)
    [chances] = recognizer(pixels(line, width, LINE_HEIGHT))
    codes = ow.unique_consecutive(chances[0].argmax(axis=1))[0]
    return codes[codes != 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("image", "detection", "recognition"):
        parser.add_argument(name)
    options = parser.parse_args()
    metadata = {each.key: each.value for each in onnx.load(options.recognition).metadata_props}
    characters = ["", *metadata["character"].splitlines(), " "]
    image = Image.open(options.image).convert("RGB")
    with ow.connect() as client:
        detector, recognizer = client.load(options.detection), client.load(options.recognition)
        for box in find_lines(detector, image):
            codes = read_line(recognizer, image.crop(box))
            print("".join(characters[code] for code in codes.tolist()))


if __name__ == "__main__":
    main()
