"""`python -m kcotton`."""

from kcotton.cli import main

if __name__ == "__main__":
    main()
