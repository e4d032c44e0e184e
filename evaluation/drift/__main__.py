"""Run the comparison."""

from evaluation.drift.comparison import main

if __name__ == "__main__":
    main()
