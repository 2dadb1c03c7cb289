"""`python -m fxshard`."""

from fxshard.cli import main

if __name__ == "__main__":
    main()
