"""`python -m warmfs` is the `warmfs` command."""

from warmfs.cli import main

if __name__ == "__main__":
    main()
