"""Pictures as people have them come out as a viewer shows them, and bad ones are refused by their header."""

import struct
import zlib

import pytest
from PIL import Image

from minisgl.core import RequestError
from minisgl.core.images import ImageFile
from minisgl.media.decoding import check_images, decode_image, image_digest
from tests.vision.checkpoints import file_of, picture

RED, WHITE = (255, 0, 0), (255, 255, 255)


def solid(mode, colour):
    return Image.new(mode, (8, 8), colour)


def empty_png(width, height):
    """A header that promises so many pixels, and no data."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(solid("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(solid("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
        (file_of(solid("LA", (0, 0))), WHITE),
        (file_of(solid("P", 0), "GIF", transparency=0), WHITE),
        (file_of(solid("L", 90), "JPEG"), (90, 90, 90)),
        (file_of(solid("1", 1)), WHITE),
        (file_of(solid("I;16", 128 * 256)), (128, 128, 128)),
        (file_of(solid("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (file_of(solid("RGB", RED), "JPEG", progressive=True), RED),
        (file_of(solid("RGB", RED), "WEBP"), RED),
        (file_of(solid("RGB", RED), "GIF", save_all=True, append_images=[solid("RGB", WHITE)]), RED),
        (file_of(solid("RGB", RED), "MPO", save_all=True, append_images=[solid("RGB", WHITE)]), RED),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_modes_and_formats(data, colour):
    assert decode_image(ImageFile(data)).getpixel((4, 4)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(format):
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned, and the stored left edge is the top
    (stored := Image.new("RGB", (32, 16), WHITE)).paste(RED, (0, 0, 16, 16))
    shown = decode_image(ImageFile(file_of(stored, format, exif=exif)))
    assert shown.size == (16, 32) and shown.getpixel((8, 4)) == pytest.approx(RED, abs=9)


def test_low_detail_is_small_and_another_image():
    high, low = (ImageFile(file_of(picture(0, (1024, 600))), low_detail=low) for low in (False, True))
    assert decode_image(low).size == (512, 300) and image_digest(low) != image_digest(high) != image_digest(
        high, "salt"
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([b""], "not a PNG"),
        ([b"<svg/>"], "not a PNG"),
        ([file_of(picture(0), "TIFF")], "not a PNG"),
        ([empty_png(9000, 9000)], "9000 x 9000, and so has more than"),
        ([empty_png(10**5, 10**5)], "has more than 67,108,864 pixels"),
        ([empty_png(8000, 8000)] * 5, "brings the prompt's images to more than"),
    ],
    ids=range(6),
)
def test_headers_that_are_refused(files, message):
    with pytest.raises(RequestError, match=f"^here .*{message}"):
        check_images(ImageFile(data, field="here") for data in files)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(format):
    data = file_of(picture(0, (200, 200)), format)
    with pytest.raises(RequestError):
        decode_image(ImageFile(data[: len(data) // 2]))
