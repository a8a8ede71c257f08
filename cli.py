"""Run offrl from a checkout: `python cli.py --help`."""

from offrl.cli import main

if __name__ == "__main__":
    main()
