"""Writes one picture in several forms, each with a PNG of what Pillow reads from it."""

import sys
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps


def main(folder: Path) -> None:
    pillow_heif.register_heif_opener()
    rows, columns = np.mgrid[:96, :150]
    planes = [rows * 2, columns * 1.5, 250 - rows - columns]
    picture = Image.fromarray(np.stack(planes, axis=-1).astype(np.uint8))

    for mode in ("RGB", "RGBA", "L", "P", "1"):
        picture.convert(mode).save(folder / f"{mode}.tif", dpi=(300, 300), software="a scanner")
    for compression in ("tiff_lzw", "tiff_adobe_deflate", "packbits"):
        picture.save(folder / f"{compression}.tif", compression=compression)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture.save(folder / f"turned-{orientation}.heic", exif=exif.tobytes(), quality=95)
        if orientation in (1, 3, 6, 7):
            picture.save(folder / f"turned-{orientation}.avif", exif=exif, quality=95)
            picture.save(folder / f"turned-{orientation}.tif", exif=exif)
    # As a phone stores a photograph.
    picture.save(folder / "thumbnail.heic", thumbnails=[64], quality=95)
    picture.save(folder / "tiles.heic", tile_size=64, quality=95)
    assert b"grid" in (folder / "tiles.heic").read_bytes()

    for file in list(folder.iterdir()):
        seen = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        Image.fromarray(np.asarray(seen)).save(f"{file}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
