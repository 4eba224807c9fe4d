"""The wall time of a landscape with its default settings.

python benchmarks/landscape_cost.py OUT line RUN RUN
python benchmarks/landscape_cost.py OUT plane RUN RUN RUN
"""

import sys
from os.path import abspath

from plain import wall_seconds

output, kind, *runs = sys.argv[1:]
words = ["landscape", kind, "--run", *map(abspath, runs), "--output_dir", abspath(output)]
print(f"{kind}: {wall_seconds('-m', 'domainbed_sharp', *words):.0f} s")
