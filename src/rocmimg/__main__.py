"""Runs the command line, for `python -m rocmimg`."""

import sys

from rocmimg.cli.main import main

sys.exit(main())
