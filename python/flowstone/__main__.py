"""The `flowstone` command."""

import signal
import sys

from flowstone import _native


def main() -> None:
    """Runs the command with this process's arguments, and exits with its status."""
    # Python's own handler would never get to run while the command does.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["flowstone", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
