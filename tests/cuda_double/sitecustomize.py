"""With this folder on PYTHONPATH, a process and all its workers see two GPUs: see `double.py`."""

import double
import faults

double.install()
faults.plant()
