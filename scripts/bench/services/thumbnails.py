"""Eight threads decode photographs of 0.3 to 6 megapixels with Pillow, and cache three smaller copies of each."""

import io
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from load import go_idle, random_for, scaled
from PIL import Image, ImageFilter  # type: ignore[import-not-found, unused-ignore]

recent: deque[bytes] = deque(maxlen=200)


def encoded(image: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def photograph(number: int) -> bytes:
    width = 640 + 200 * number
    blots = Image.frombytes("RGB", (40, 30), random_for(-number).randbytes(40 * 30 * 3))
    return encoded(blots.resize((width, width * 3 // 4), Image.Resampling.BILINEAR), "JPEG")


def convert(job: int) -> int:
    random = random_for(job)
    image = Image.open(io.BytesIO(random.choice(uploads)))
    image = image.crop((random.randrange(100), random.randrange(100), image.width, image.height))
    checksum = 0
    for width, kind in (random.randrange(500, 1200), "JPEG"), (320, "JPEG"), (96, "PNG"):
        image = image.resize((width, width * 3 // 4), Image.Resampling.BILINEAR)
        recent.append(copy := encoded(image.filter(ImageFilter.SHARPEN), kind))
        checksum = zlib.crc32(copy, checksum)
    return checksum


uploads = [photograph(number) for number in range(12)]
with ThreadPoolExecutor(8) as workers:
    go_idle(sum(workers.map(convert, range(scaled(150)))))
