"""The `broker` command. A hook runs around each of an agent's tools, so it does not wait for click."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["hook"]:
        from broker.hooks.process import run_if_plain

        run_if_plain(sys.argv[2:])
    from broker.cli.main import main as command_line

    command_line(prog_name="broker")


if __name__ == "__main__":
    main()
