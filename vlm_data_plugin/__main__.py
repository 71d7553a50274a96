"""`python -m vlm_data_plugin`, the form in which torchrun launches the command."""

import sys

from vlm_data_plugin.cli.main import main

sys.exit(main())
