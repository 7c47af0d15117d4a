"""`python flow/build.py CONFIG [--output-dir DIR]` is `bitfold build CONFIG [--output-dir DIR]`."""

import sys

from bitfold.commands.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "build")
    main()
