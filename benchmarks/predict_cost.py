"""The time and the peak memory of `predict` on a large folder.

python benchmarks/predict_cost.py RUN PICTURES [COUNT]

The folder is COUNT links (default 100,000) to the pictures under PICTURES.
"""

import resource
import sys
import tempfile
from pathlib import Path

from plain import wall_seconds

run, pictures = (Path(word).resolve() for word in sys.argv[1:3])
count = int(sys.argv[3]) if sys.argv[3:] else 100_000
originals = sorted(path for path in pictures.rglob("*") if path.suffix in (".jpg", ".png"))
with tempfile.TemporaryDirectory() as scratch:
    for number in range(count):
        original, folder = originals[number % len(originals)], Path(scratch, "pictures", str(number // 1000))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}{original.suffix}").symlink_to(original)
    flags = ["--run", run, "--images", f"{scratch}/pictures", "--output_dir", f"{scratch}/out", "--to_label", 75]
    seconds = wall_seconds("-m", "domainbed_sharp", "predict", *flags)
print(
    f"{count:,} pictures: {seconds:.0f} s, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB"
)
