"""Prints the folder that holds the C interface, for `cmake -Doutrider_DIR=...`."""

import sys
from pathlib import Path

from runtime.api.flags import Parser

if __name__ == "__main__":
    Parser("runtime.embed", __doc__).parse_args()
    folder = Path(__file__).resolve().parent
    if not (folder / "liboutrider.so").exists():
        sys.exit("error: the C interface has not been built; install the package with pip")
    print(folder)
