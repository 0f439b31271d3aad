"""`python -m kitchen`, the same as the `kitchen` command."""

import sys

from kitchen.cli import main

if __name__ == "__main__":
    sys.exit(main())
