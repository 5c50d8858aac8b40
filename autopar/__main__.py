"""`python -m autopar`, the same as the `autopar` command."""

import sys

from autopar.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
