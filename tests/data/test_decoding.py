from itertools import islice, repeat

import numpy as np
import pytest
from PIL import ExifTags, Image

from lit_ceq.data import decoding
from lit_ceq.data.decoding import ImageFile, decode_image, decode_images, default_size
from lit_ceq.errors import UserError
from tests.data.image_files import pixels_of

ORANGE = (200, 100, 50)


@pytest.fixture
def saved(tmp_path):
    def save(image, name, **options):
        image.save(tmp_path / name, **options)
        return ImageFile(name, tmp_path / name)

    return save


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "mode", "color", "expected"),
    [
        ("a.JPG", "RGB", ORANGE, ORANGE),
        ("a.webp", "RGB", ORANGE, ORANGE),
        ("a.bmp", "RGB", ORANGE, ORANGE),
        ("a.png", "1", 1, 255),
        ("a.png", "L", 90, 90),
        ("a.png", "LA", (90, 10), 90),
        ("a.png", "P", ORANGE, ORANGE),
        ("a.png", "RGBA", (*ORANGE, 128), ORANGE),
        ("a.jpg", "CMYK", (55, 155, 205, 0), ORANGE),
        ("a.tif", "CMYK", (55, 155, 205, 0), ORANGE),
        ("a.png", "I;16", 90 * 257, 90),
        ("a.tiff", "I;16", 65535, 255),
        ("a.tiff", "I;16B", 90 * 256, 90),
    ],
)
def test_every_format_keeps_its_color(saved, name, mode, color, expected):
    image = Image.new(mode, (40, 30), color)
    options = {"transparency": b"\x80"} if mode == "P" else {"lossless": name == "a.webp"}
    pixels = decode_image(saved(image, name, **options), (5, 7))
    assert (pixels.shape, pixels.dtype) == ((5, 7, 3), np.uint8)
    assert np.abs(pixels.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_rotation_is_applied_once(saved, name):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(Image.fromarray(np.rot90(upright)), name, exif=exif, lossless=name == "a.webp")
    assert default_size([file]) == (32, 16)
    assert np.abs(decode_image(file, (32, 16)).astype(int) - upright).max() <= 2


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(20, 30)] * 3, (20, 30)),
        ([(224, 224)], (224, 224)),
        ([(480, 640)] * 2, (224, 224)),
        ([(10, 10), (20, 45), (90, 90)], (30, 30)),
    ],
)
def test_default_size(saved, sizes, expected):
    files = [saved(Image.new("RGB", size[::-1]), f"{i}.jpg") for i, size in enumerate(sizes)]
    assert default_size(files) == expected


def test_streams_in_order_and_reads_only_a_little_ahead(saved):
    names = [f"{number}.png" for number in range(50)]
    files = [saved(Image.fromarray(pixels_of(name)), name) for name in names]
    assert np.array_equal(list(decode_images(files, (6, 6))), [pixels_of(name) for name in names])
    many = repeat(files[0], 1000)
    assert len(list(islice(decode_images(many, (6, 6)), 3))) == 3
    assert len(list(many)) > 950


def test_lists_every_unreadable_image(saved, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 5000)
    noise = Image.fromarray(pixels_of("noise", (64, 64)))
    cut, empty = saved(noise, "cut.jpg"), saved(noise, "empty.png")
    cut.path.write_bytes(cut.path.read_bytes()[:1500])
    empty.path.write_bytes(b"")
    huge = saved(Image.new("L", (80, 80)), "huge.png")
    floats = saved(Image.new("F", (4, 4)), "floats.tif")
    good = saved(noise, "good.png")

    stream = decode_images([good, cut, good, empty, huge, floats], (4, 4))
    next(stream)
    with pytest.raises(UserError) as failure:
        next(stream)
    reasons = dict(line.strip().split(": ", 1) for line in str(failure.value).splitlines()[1:])
    assert list(reasons) == ["cut.jpg", "empty.png", "huge.png", "floats.tif"]
    assert "limit of 5,000 pixels" in reasons["huge.png"]
