"""With this folder on PYTHONPATH, an engine's workers run Triton's interpreter as `test_batch_invariance.py` does."""

from tests.interpreter import patch_once_a_launch, prepare_for_batch_invariance

patch_once_a_launch()
prepare_for_batch_invariance()
