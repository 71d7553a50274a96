"""Runs the `vlm-stream` command as `python -m vlm_data_plugin`, which is the form that torchrun needs."""

import sys

from vlm_data_plugin.cli.main import main

sys.exit(main())
