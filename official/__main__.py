"""python -m official COMMAND [ARGUMENTS]"""

import argparse
import importlib
import sys

from official import _arguments
from official._arguments import COMMANDS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m official",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {k:11}{about}" for k, (_, about) in COMMANDS.items()),
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see COMMAND --help")
    options = parser.parse_args(sys.argv[1:2])  # the rest goes on untouched, `--` included
    parsed = _arguments.parse(options.command, sys.argv[2:])
    module = COMMANDS[options.command][0]  # imported only now, since it loads TensorFlow
    if options.command == "legacy":  # Its program has its own Keras, log and errors.
        try:
            command = importlib.import_module(module)
        except ImportError as error:
            parser.exit(2, f"error: {error}\n")
        return command.main(parsed)
    command = importlib.import_module(module)
    with importlib.import_module("official.utils.logs.console").program():
        command.main(sys.argv[2:])


if __name__ == "__main__":
    main()
