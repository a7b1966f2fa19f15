"""``make stacks``: real trainers on two CPU ranks, on stock torch and with TORCH_OVERRIDES=1.

They run with the libraries of requirements.txt, so pytest collects nothing here.
"""

import os
import sys

# The libraries read these when they are imported. Every model and data set is made on the spot.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
# Both stacks import torchao if it happens to be installed, and it may not fit this torch.
sys.modules["torchao"] = None
